from running import refused, run

from selfsight.utils.runs.manifest import MANIFEST, Manifest, Role


def write(manifest, name, text, **options):
    with manifest.writing(manifest.folder / name, Role.REPORT, **options) as partial:
        partial.write_text(text)
    return manifest.folder / name


def test_a_file_is_ours_only_while_it_is_as_we_wrote_it(tmp_path):
    manifest = Manifest(tmp_path)
    kept, edited, linked = (write(manifest, name, "ours") for name in ("kept", "edited", "linked"))
    edited.write_text("ours, and more")
    linked.unlink()
    linked.symlink_to(kept)
    (twin := tmp_path / "twin").write_text("ours")
    assert Manifest(tmp_path).foreign([kept, edited, linked, twin, tmp_path / "absent"]) == [edited, linked, twin]


def test_a_file_that_grows_stays_ours_until_its_start_changes(tmp_path):
    manifest = Manifest(tmp_path)
    file = write(manifest, "lines", "first\n", grows=True)
    file.write_text("first\nsecond\n")
    assert not manifest.foreign([file])
    file.write_text("other\nsecond\n")
    assert manifest.foreign([file])


def test_an_entry_that_a_kill_cut_short_costs_no_other(tmp_path):
    manifest = Manifest(tmp_path)
    first, cut = write(manifest, "first", "1"), write(manifest, "cut", "2")
    (tmp_path / MANIFEST).write_bytes((tmp_path / MANIFEST).read_bytes()[:-9])
    last = write(manifest, "last", "3")
    assert manifest.foreign([first, cut, last]) == [cut]


def test_overwrite_replaces_a_tools_result_unless_it_was_edited(finetuned, clothes, tmp_path):
    table = tmp_path / "top.csv"
    flags = f"--pretrained {finetuned}/checkpoint_best.pth --root {clothes}/val --num_workers 0 --output {table}"
    run("predict", flags)
    run("predict", f"{flags} --overwrite")
    corrected = table.read_bytes().replace(b"boot", b"shoe")
    table.write_bytes(corrected)
    assert "changed since" in refused("predict", f"{flags} --overwrite")
    assert table.read_bytes() == corrected
