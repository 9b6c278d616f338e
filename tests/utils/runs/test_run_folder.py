"""Nothing of the user's is destroyed, and a run folder has one history."""

import random
import re
import shutil
from unittest import mock

import pytest
import torch
from resolving import STORED
from running import NANO, attempt, checkpoint, digest, metrics, refused, resumed_steps, run

from selfsight.data.packing.shard_writer import ShardWriter
from selfsight.data.readers.layouts import open_splits


def strew(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pth"):
            torch.save({"model": {"weight": torch.ones(1)}}, folder / name)
        else:
            (folder / name).write_text(f"mine: {name}\n")
    return digest(folder)


def assert_kept(before, folder):
    after = digest(folder)
    assert before and {path: after.get(path) for path in before} == before


def test_overwrite_never_removes_training_images_or_the_users_files(tiny, clothes, tmp_path):
    shutil.copytree(clothes, tmp_path / "pictures")
    mine = strew(tmp_path, ["checkpoint_x.pth", "encoder/notes.txt", "config.yaml", "log.txt", "tensorboard/mine"])
    flags = f"{tiny} {NANO} --root {tmp_path}/pictures --output_dir {tmp_path} --overwrite --tfboard"
    run("pretrain", flags)
    assert "selfsight_config.yaml" in run("pretrain", f"{flags} --max_epoch 1")
    assert_kept(mine, tmp_path)
    assert len(open_splits(f"{tmp_path}/pictures").train) == 65 and not list(tmp_path.glob("pictures/*.png"))
    assert [path.name for path in tmp_path.glob("selfsight_pictures/*")] == ["epoch_0001.png"]
    assert len(list(tmp_path.glob("tensorboard/events*"))) == 1 and not (tmp_path / ".overwritten").exists()


@pytest.mark.parametrize("name", ["encoder/config.json", "checkpoint_last.pth", "checkpoint_0002.pth", "metrics.jsonl"])
def test_a_run_that_needs_the_name_of_a_users_file_is_refused(name, tiny, tmp_path):
    mine = strew(tmp_path, [name])
    assert "a file of that name" in refused("pretrain", f"{tiny} {NANO} --output_dir {tmp_path} --overwrite")
    assert_kept(mine, tmp_path)


@pytest.mark.parametrize(("script", "source"), [("pretrain", "encoder"), ("finetune", "checkpoint_0001.pth")])
def test_overwrite_spares_its_own_pretrained(script, source, tiny, pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    before = digest(folder)
    assert "is an input, given by --pretrained" in refused(
        script, f"{tiny} --pretrained {folder}/{source} --output_dir {folder} --overwrite"
    )
    assert digest(folder) == before


def test_an_overwritten_run_lasts_until_the_new_one_has_saved(tiny, pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    refused("pretrain", f"{tiny} {NANO} --output_dir {folder} --overwrite", out_of_memory=1)
    assert (
        digest(folder / ".overwritten" / "1" / "encoder").values()
        and checkpoint(folder / ".overwritten" / "1")["step"] == 8
    )
    run("pretrain", f"{tiny} {NANO} --output_dir {folder} --resume auto")
    assert not (folder / ".overwritten").exists()


def test_a_folder_of_the_first_release_is_recognised(tiny, tmp_path):
    shutil.copytree(STORED / "finetune", tmp_path, dirs_exist_ok=True)
    run("finetune", f"{tiny} {NANO} --output_dir {tmp_path} --overwrite --max_epoch 1")
    assert (
        "vit_nano" in (tmp_path / "config.yaml").read_text() and checkpoint(tmp_path)["settings"]["model"] == "vit_nano"
    )


@pytest.mark.parametrize("extra", ["", "--resume auto"])
def test_a_finished_run_without_its_checkpoints_is_still_a_run(extra, tiny, pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run", ignore=shutil.ignore_patterns("*.pth"))
    assert "without its checkpoints" in refused("pretrain", f"{tiny} {NANO} --output_dir {folder} {extra}")


def test_going_back_sets_the_later_files_aside(finetuned, tmp_path):
    folder = shutil.copytree(finetuned, tmp_path / "run")
    before = {path.name: content for path, content in digest(folder).items() if path.suffix == ".pth"}
    printed = run("finetune", f"--resume {folder}/checkpoint_0001.pth --base_lr 0 --num_workers 0", stop=6)
    assert f"backed up in {folder}/set_aside/1" in printed
    kept = {path.name: content for path, content in digest(folder / "set_aside" / "1").items()}
    assert before["checkpoint_best.pth"] in [*kept.values(), digest(folder)[folder / "checkpoint_best.pth"]]
    assert (
        kept["checkpoint_0003.pth"] == before["checkpoint_0003.pth"] and len(metrics(folder / "set_aside" / "1")) == 3
    )
    assert checkpoint(folder, "best")["epoch"] == 1
    (folder / "checkpoint_last.pth").unlink()
    assert resumed_steps(run("finetune", f"--resume auto --output_dir {folder} --num_workers 0")) == [4]


def test_another_runs_checkpoint_inside_the_folder_is_refused(tiny, pretrained, tmp_path):
    run("pretrain", f"{tiny} {NANO} --output_dir {tmp_path} --max_epoch 1")
    shutil.copy(pretrained / "checkpoint_0001.pth", tmp_path / "theirs.pth")
    assert "another run" in refused("pretrain", f"--resume {tmp_path}/theirs.pth")


def test_an_evaluation_stays_out_of_the_default_folders_run(tiny, finetuned, tmp_path):
    run("finetune", f"{tiny} {NANO} --path_to_save {tmp_path} --max_epoch 1")
    before = digest(tmp_path)
    run("finetune", f"{tiny} --eval --pretrained {finetuned}/checkpoint_last.pth --path_to_save {tmp_path}")
    assert_kept(before, tmp_path)
    assert metrics(tmp_path / "custom" / "vit_nano" / "finetune" / "eval")[0]["eval"]


def test_only_the_newest_checkpoints_are_kept(tiny, tmp_path):
    strew(tmp_path, ["checkpoint_1.pth"])
    run("finetune", f"{tiny} {NANO} --max_epoch 4 --keep_checkpoints 2 --output_dir {tmp_path}")
    assert sorted(path.stem.partition("_")[2] for path in tmp_path.glob("*.pth")) == [
        "0003",
        "0004",
        "1",
        "best",
        "last",
    ]


def test_a_pack_replaces_only_its_own_and_only_once_it_is_whole(clothes, tmp_path, monkeypatch):
    flags = f"--root {clothes}/val --num_workers 0 --overwrite --output {tmp_path}"
    run("pack", f"{flags}/cats")
    cats = digest(tmp_path)
    run("pack", flags)
    whole = digest(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "add", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        assert "could not be written" in refused("pack", f"{flags} --root {clothes}")
    assert digest(tmp_path) == whole and len(open_splits(str(tmp_path)).train) == 25
    run("pack", f"{flags} --root {clothes}")
    assert_kept(cats, tmp_path)
    assert len(open_splits(str(tmp_path)).train) == 65 and not list(tmp_path.glob("*.tar"))


def test_a_tool_replaces_its_own_results_and_nothing_else(finetuned, clothes, tmp_path):
    (tmp_path / "labels.csv").write_text(f"path,label,note\n{next(clothes.glob('val/*/*'))},bag,")
    mine = strew(tmp_path, ["notes.csv", "model/config.json", "model.onnx"])
    weights = f"--pretrained {finetuned}/checkpoint_last.pth --overwrite"
    predict = f"{weights} --num_workers 0 --root {tmp_path}/labels.csv --output {tmp_path}"
    assert "is an input, given by --root" in refused("predict", f"{predict}/labels.csv")
    assert "not written by selfsight" in refused("predict", f"{predict}/notes.csv")
    assert "not written by selfsight" in refused("export", f"{weights} --output {tmp_path}/model")
    assert "not written by selfsight" in refused("export", f"{weights} --format onnx --output {tmp_path}/model.onnx")
    assert_kept(mine, tmp_path)
    for _ in range(2):
        run("predict", f"{predict}/top.csv --root {clothes}/val")
        run("predict", f"{predict}/features.npz --root {clothes}/val")
        run("export", f"{weights} --format onnx --output {tmp_path}/own.onnx")
        run("export", f"{weights} --output {tmp_path}/own")
    assert "is an input, given by --pretrained" in refused(
        "export", f"--pretrained {tmp_path}/own --output {tmp_path}/own --overwrite"
    )


MINE = [
    "notes.txt",
    "config.yaml",
    "per_class.csv",
    "checkpoint_mine.pth",
    "pictures/epoch_0001.png",
    "encoder/a.bin",
    "export/README",
    "packs/old/shard-000000.tar",
    "set_aside/1/notes.txt",
    "features_mine.bin",
]


@pytest.mark.parametrize("seed", range(3))
def test_random_work_in_a_folder_keeps_the_users_files_and_the_best_checkpoint(seed, tiny, clothes, tmp_path):
    draw, folder = random.Random(seed), tmp_path / "run"
    mine = strew(folder, MINE)
    script = "lincls" if seed == 2 else "finetune"
    train = f"{tiny} {NANO} --pretrained random --max_epoch 4 --eval_epoch 1 --output_dir {folder}"
    actions = ["train", "stop", "go back", "overwrite", "evaluate", "export", "pack", "go back", "train"]
    for action in ["stop", *draw.sample(actions, len(actions))]:
        source, new_lr = (
            draw.choice(sorted(folder.glob("checkpoint_[0lb]*.pth")) or [None]),
            f"--base_lr {draw.choice([0.003, 0.03, 0.1])}",
        )
        has_steps_left = source and torch.load(source, weights_only=True)["epoch"] < 4
        again = f"--resume auto --output_dir {folder} --num_workers 0" if source else f"{train} --resume auto"
        program, flags = {
            "train": (script, again),
            "stop": (script, again),
            "go back": (script, f"{train} --resume {source} {new_lr if has_steps_left else ''}"),
            "overwrite": (script, f"{train} --overwrite --seed {draw.randrange(99)} {new_lr}"),
            "evaluate": (script, f"{tiny} --eval --pretrained {source} --output_dir {folder}"),
            "export": ("export", f"--pretrained {source} --output {folder}/export --overwrite"),
            "pack": ("pack", f"--root {clothes} --output {folder}/packs --overwrite --num_workers 0"),
        }[action]
        stops = action == "stop" or (action in ("go back", "overwrite") and draw.random() < 0.5)
        status, printed = attempt(program, flags, **({"stop": draw.randrange(5, 15)} if stops else {}))
        assert status == 0, (action, printed)
        assert_kept(mine, folder)

        scores = [line["acc1"] for line in metrics(folder) if not line.get("eval")]
        best = checkpoint(folder)["best"]
        assert len(scores) == checkpoint(folder)["epoch"] and (
            best["acc1"] == max(scores) or "restarts here" in (folder / "log.txt").read_text()
        )
        if said := re.search(r"Best Acc@1 ([\d.]+)", printed):
            assert float(said[1]) == pytest.approx(best["acc1"])
        run(script, f"{tiny} --eval --pretrained {folder}/checkpoint_best.pth --output_dir {tmp_path}/check")
        assert metrics(tmp_path / "check")[-1]["acc1"] == best["acc1"], action


def test_overwrite_spares_what_was_brought_from_other_runs(tiny, finetuned, pretrained, tmp_path):
    folder = shutil.copytree(finetuned, tmp_path / "run")
    run("export", f"--pretrained {folder}/checkpoint_best.pth --output {folder}/encoder")
    exported, flags = digest(folder / "encoder"), f"{tiny} {NANO} --output_dir {folder} --overwrite --max_epoch 1"
    run("finetune", flags)
    assert_kept(exported, folder)
    shutil.copy(pretrained / "checkpoint_last.pth", folder / "checkpoint_0100.pth")
    assert "checkpoint_0100.pth does not belong to this run" in refused("finetune", flags)


def test_the_checkpoint_that_was_named_outlasts_keep_checkpoints(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    run("pretrain", f"--resume {folder}/checkpoint_0001.pth --max_epoch 3 --keep_checkpoints 1 --num_workers 0")
    assert sorted(path.name for path in folder.glob("*0*.pth")) == ["checkpoint_0001.pth", "checkpoint_0003.pth"]


def test_a_users_own_split_csv_stays_though_it_looks_like_ours(tiny, clothes, tmp_path):
    own = b"path,split\r\na.png,train\r\n"
    (tmp_path / "split.csv").write_bytes(own)
    for _ in range(2):
        run(
            "finetune",
            f"{tiny} {NANO} --root {clothes}/train --max_epoch 1 --folds 0 --output_dir {tmp_path} --overwrite",
        )
        assert (tmp_path / "split.csv").read_bytes() == own
        assert len((tmp_path / "selfsight_split.csv").read_text().splitlines()) == 1 + 65


def test_an_edited_report_is_set_aside(tiny, finetuned, tmp_path):
    flags = f"{tiny} --eval --pretrained {finetuned}/checkpoint_best.pth --output_dir {tmp_path}"
    run("finetune", flags)
    table = tmp_path / "report_eval" / "predictions.csv"
    written = table.read_bytes()
    assert "backed up" not in run("finetune", flags)
    table.write_bytes(written + b"reviewed\r\n")
    assert "has been edited" in run("finetune", flags) and table.read_bytes() == written
    assert (tmp_path / "set_aside" / "1" / "report_eval" / table.name).read_bytes() == written + b"reviewed\r\n"


def test_going_back_to_the_best_epoch_keeps_its_report(tiny, tmp_path):
    run("finetune", f"{tiny} {NANO} --base_lr 1e-12 --output_dir {tmp_path}")  # the first epoch stays the best
    report = digest(tmp_path / "report")
    run("finetune", f"--resume {tmp_path}/checkpoint_0001.pth --num_workers 0")
    assert (tmp_path / "set_aside").exists() and report and digest(tmp_path / "report") == report


def test_an_overwrite_that_could_not_save_goes_on_and_spares_what_is_not_its_own(tiny, finetuned, tmp_path):
    folder = shutil.copytree(finetuned, tmp_path / "run")
    flags, aside = f"{tiny} {NANO} --max_epoch 1 --output_dir {folder}", folder / ".overwritten"
    with mock.patch("torch.save", side_effect=OSError(28, "No space left on device")):
        assert "--resume auto" in refused("finetune", f"{flags} --overwrite")
    (aside / "1" / "notes.txt").write_text("mine")
    run("finetune", f"{flags} --resume auto --pretrained {aside}/1/checkpoint_best.pth")
    assert sorted(path.name for path in aside.rglob("*")) == ["1", "checkpoint_best.pth", "notes.txt"]
