"""A result replaces only what its manifest lists as unchanged, and a kill does not move it elsewhere."""

import multiprocessing
import os
import shutil
import signal

import pytest
from running import ROOT, digest, refused, run

from selfsight.utils.runs.manifest import MANIFEST, Role
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.spreadsheet import write_csv

STORED = ROOT / "tests" / "format_1_6427e94"
SEGMENTER = f"--pretrained {STORED}/stopped/finetune_segment/checkpoint_last.pth --num_workers 0"


@pytest.fixture
def predict(tmp_path):
    """A command that has written masks into out/."""
    (tmp_path / "new").mkdir()
    for number, name in enumerate(["plain", "line\u2028break", "a, b"]):
        shutil.copy(STORED / f"scenes/train/images/{number}.png", tmp_path / "new" / f"{name}.png")
    flags = f"{SEGMENTER} --root {tmp_path}/new --output {tmp_path}/out --overwrite"
    run("predict", flags)
    return flags


def test_unchanged_masks_are_replaced_whatever_their_names_and_the_users_files_stay(predict, tmp_path):
    (tmp_path / "out" / "mine.png").write_text("mine")
    (tmp_path / "new" / "a, b.png").unlink()
    run("predict", predict)
    names = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert names == {"000000_line\u2028break.png", "000001_plain.png", "mine.png"}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("name", ["000002_plain.png", "predictions.csv"])
def test_a_corrected_mask_or_table_stays(name, has_manifest, predict, tmp_path):
    edited = tmp_path / "out" / name
    edited.write_bytes(edited.read_bytes() + b"corrected")
    if not has_manifest:
        (tmp_path / "out" / MANIFEST).unlink()
    before = digest(tmp_path / "out")
    assert "--overwrite leaves it" in refused("predict", predict)
    assert digest(tmp_path / "out") == before


@pytest.mark.parametrize(("output", "table"), [("out", "out/predictions.csv"), ("top.csv", "top.csv")])
def test_a_strangers_table_and_the_files_that_it_names_stay(output, table, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "theirs.png").write_text("theirs")
    write_csv(tmp_path / table, ["path", "file_predicted"], [["a.png", "theirs.png"]])
    before, flags = digest(tmp_path), f"{SEGMENTER} --root {STORED}/scenes/val/images --overwrite"
    assert "--overwrite leaves it" in refused("predict", f"{flags} --output {tmp_path}/{output}")
    assert digest(tmp_path) == before


def test_a_table_of_ours_is_known_whatever_its_headings(tmp_path):
    for weight in (1, 2):
        with ToolOutput(f"{tmp_path}/top.csv", overwrite=True, inputs={}).writing_file() as file:
            write_csv(file, ["path", "weight, kg_predicted"], [["a.png", weight]])
    assert (tmp_path / "top.csv").read_text().endswith("a.png,2\n")


def killed(work, replacements):
    """Does `work` in a process that is killed once so many files are in place."""

    def child():
        replace, left = os.replace, iter(range(replacements))
        os.replace = lambda *paths: replace(*paths) if next(left, None) is not None else os.kill(os.getpid(), 9)
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("replacements", [0, 1])
def test_a_kill_during_the_first_report_does_not_move_the_later_ones(replacements, tmp_path):
    def report(text):
        files = dict.fromkeys(["a.csv", "b.csv"], lambda path: path.write_text(text))
        RunFolder(tmp_path, writes=True).write_report("report", files)

    killed(lambda: report("first"), replacements)
    report("second")
    found = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*.csv")}
    assert found == {"report/a.csv": "second", "report/b.csv": "second"}


def test_a_killed_tool_can_be_run_again(tmp_path):
    def write():
        with ToolOutput(str(tmp_path), overwrite=False, inputs={}).writing_folder(Role.TOOL_MAPS) as staging:
            (staging / "a.png").write_text("mask")

    killed(write, 0)
    write()
    assert {path.name for path in tmp_path.iterdir()} == {"a.png", MANIFEST}
