"""main_pretrain.py in one process: what it leaves, how it resumes, and what it refuses."""

import re
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from running import (
    METHODS,
    NANO,
    SMALL_MOCO,
    assert_same_run,
    checkpoint,
    digest,
    losses,
    metrics,
    refused,
    resumed_steps,
    run,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_the_run_folder(pretrained):
    baseline, *epochs = metrics(pretrained)
    assert baseline["step"] == 0 and 20 < baseline["knn_acc1"] <= 100
    assert [(line["epoch"], line["step"]) for line in epochs] == [(1, 4), (2, 8)]
    assert {"loss", "lr", "images_per_s", "data_wait", "knn_acc1"} <= epochs[0].keys()
    assert epochs[1]["loss"] < epochs[0]["loss"]
    names = {path.name for path in pretrained.glob("*.pth")}
    assert names == {"checkpoint_last.pth", "checkpoint_0001.pth", "checkpoint_0002.pth"}
    saved = checkpoint(pretrained)
    assert saved["format_version"] == 1 and saved["classes"] == ["bag", "boot", "dress", "sandal", "trouser"]
    assert saved["optimizer"]["encoder.cls_token"]["exp_avg"].shape == (1, 1, 96)

    text = (pretrained / "log.txt").read_text()
    assert all(re.match(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] ", line) for line in text.splitlines())
    for words in (
        "GFLOPs",
        "effective batch 16",
        "peak learning rate 6.25e-05",
        "Command:",
        "torch 2",
        "images/s",
        "eta",
    ):
        assert words in text
    events = EventAccumulator(str(pretrained / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("epoch/loss")] == pytest.approx(losses(pretrained))
    assert [event.step for event in events.Images("reconstructions")] == [4, 8]


def test_plain_timm_loads_the_encoder(pretrained):
    model = timm.create_model(f"local-dir:{pretrained}/encoder", pretrained=True)
    trained = {k.removeprefix("encoder."): v for k, v in checkpoint(pretrained)["model"].items() if "decoder" not in k}
    torch.testing.assert_close(dict(model.state_dict()), trained, rtol=0, atol=0)
    config = timm.data.resolve_model_data_config(model)
    assert (tuple(config["input_size"]), list(config["mean"])) == ((1, 32, 32), [0.449])


def test_pictures_show_the_original_and_hide_three_quarters(pretrained, clothes, tmp_path):
    run(
        "pretrain",
        f"--eval --pretrained {pretrained}/checkpoint_last.pth --root {clothes} --output_dir {tmp_path} --crop_pct 1",
    )
    masked, original, restored = (
        np.asarray(Image.open(tmp_path / "pictures" / "eval.png"))[22:182:5, left : left + 160 : 5, 0].astype(int)
        for left in (2, 166, 330)
    )
    source = Image.open(min((clothes / "val" / "bag").iterdir())).resize((32, 32), Image.BICUBIC)
    assert np.abs(original - np.asarray(source)).max() <= 1
    hidden = (np.abs(masked - 128) <= 1).reshape(4, 8, 4, 8).all((1, 3))
    assert hidden.sum() == 12
    assert ((restored != original).reshape(4, 8, 4, 8).any((1, 3)) == hidden).all()
    assert [line["step"] for line in metrics(tmp_path)] == [8]


def test_config_yaml_repeats_the_run(pretrained, tmp_path):
    run("pretrain", f"--config {pretrained}/config.yaml --output_dir {tmp_path}")
    assert_same_run(pretrained, tmp_path)


VARIANTS = METHODS | {
    "sgd-ema": f"{NANO} -opt sgd --ema 0.9 -lrs step --max_grad_value 0.01 --drop_path 0.2 --batch_size 8 -accu 2",
    "fp16": f"{NANO} --precision fp16 -lrs onecycle --grad_checkpoint --batch_size 32",
    "moco-resnet": f"-m test_resnet {SMALL_MOCO} --base_lr 0.1",
    "simmim-resnet": "-m test_resnet --loss_type sim_mae",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_resumed_in_mid_epoch_is_bit_identical_and_feeds_both_other_scripts(variant, tiny, tmp_path):
    flags = f"{tiny} {VARIANTS[variant]} --knn_images 20"
    run("pretrain", f"{flags} --output_dir {tmp_path}/whole")
    assert "--resume auto" in run("pretrain", f"{flags} --output_dir {tmp_path}/broken", stop=3)
    assert resumed_steps(run("pretrain", f"{flags} --output_dir {tmp_path}/broken --resume auto --num_workers 2")) == [
        3
    ]
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert (tmp_path / "whole" / "pictures" / "epoch_0002.png").exists()
    if "moco" in variant:
        assert metrics(tmp_path / "whole")[-1]["negatives"] == 15
    if variant in METHODS and variant not in ("cross", "simmim", "fastmim"):  # whose encoder is MAE's
        data = " ".join(tiny.split()[:2]) + " --batch_size 32 -accu 1 --max_epoch 1 --num_workers 0"
        for script, source in (("finetune", "checkpoint_last.pth"), ("lincls", "encoder")):
            run(script, f"{data} --pretrained {tmp_path}/whole/{source} --output_dir {tmp_path}/{script}")
            assert metrics(tmp_path / script)[-1]["val_images"] == 25


@pytest.mark.parametrize("fault", ["stop", "stop_in_evaluation"])
def test_a_stop_at_the_end_of_an_epoch_keeps_its_evaluation(fault, tiny, pretrained, tmp_path):
    flags = f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}"
    run("pretrain", flags, **{fault: 4})
    assert (checkpoint(tmp_path)["step"], len(metrics(tmp_path))) == (4, 1)
    run("pretrain", f"--resume {tmp_path}/checkpoint_last.pth --num_workers 0")  # the rest is in the checkpoint
    assert_same_run(pretrained, tmp_path)


def test_resuming_an_earlier_checkpoint_doubles_no_line(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 3, "st')
    run("pretrain", f"--resume {folder}/checkpoint_0001.pth --num_workers 0")
    assert_same_run(pretrained, folder)


def test_a_finished_run_can_be_lengthened(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    assert "has finished" in run("pretrain", f"--output_dir {folder} --resume auto")
    assert "--max_epoch was 2 and is now 3" in run("pretrain", f"--output_dir {folder} --resume auto --max_epoch 3")
    assert [line["epoch"] for line in metrics(folder)] == [0, 1, 2, 3]


def test_start_epoch_joins_the_schedule_there(tiny, pretrained, tmp_path):
    run("pretrain", f"{tiny} {NANO} --output_dir {tmp_path} --start_epoch 1 --knn_images 0")
    assert [(line["step"], line["lr"]) for line in metrics(tmp_path)] == [(8, metrics(pretrained)[-1]["lr"])]


def test_a_finished_run_resumed_elsewhere_leaves_the_encoder_that_the_log_names(pretrained, tmp_path):
    assert f"Encoder: {tmp_path}/encoder" in run(
        "pretrain", f"--resume {pretrained}/checkpoint_last.pth --output_dir {tmp_path}"
    )
    ours, theirs = ((folder / "encoder" / "model.safetensors").read_bytes() for folder in (tmp_path, pretrained))
    assert ours == theirs


@pytest.mark.parametrize(
    ("spreads", "collapses", "is_short"),
    [([0, 1e-3, 0.1], 0, False), ([0, 1e-3, 3e-3], 0, True), ([0, 1e-3, 1e-3], 1, False), ([0.5, 1e-3, 0], 2, False)],
)
def test_a_spread_that_still_grows_is_no_collapse(spreads, collapses, is_short, tiny, tmp_path, monkeypatch):
    values = iter(spreads)
    monkeypatch.setattr("selfsight.utils.evaluation.monitor.feature_spread", lambda _: next(values))
    printed = run("pretrain", f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}")
    assert (printed.count("collapsed"), "Train for longer" in printed) == (collapses, is_short)


def test_without_labels_the_monitor_warns_of_collapse(tiny, clothes, tmp_path):
    printed = run("pretrain", f"{tiny} {NANO} --root {clothes}/train/bag --batch_size 8 --output_dir {tmp_path}/a")
    assert metrics(tmp_path / "a")[-1].keys() & {"feature_spread", "knn_acc1"} == {"feature_spread"}
    assert "collapsed" not in printed
    (tmp_path / "blank").mkdir()
    for number in range(16):
        Image.new("L", (8, 8), 200).save(tmp_path / "blank" / f"{number}.png")
    assert "collapsed" in run("pretrain", f"{tiny} {NANO} --root {tmp_path}/blank --output_dir {tmp_path}/b")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["already holds a run", "--resume auto", "--overwrite"]),
        ("--resume auto -m vit_t", ["--model vit_nano", "vit_t"]),
        ("--resume auto --img_size 64", ["32 32", "64 64"]),
        ("--resume auto --batch_size 8", ["effective batch of 16", "this command 8"]),
        ("--resume auto --dataset sample --root none", ["--dataset custom", "has sample"]),
        ("--resume auto --dataset sample", ["would not be read"]),
        ("--resume auto -opt sgd", ["adamw", "sgd"]),
        ("--resume auto --max_epoch 1", ["past --max_epoch 1"]),
        ("--overwrite --mask_ratio 1", ["masks all"]),
    ],
)
def test_an_occupied_folder_is_left_as_it_is(flags, words, tiny, pretrained):
    before = digest(pretrained)
    message = refused("pretrain", f"{tiny} {NANO} --eval_epoch 1 --output_dir {pretrained} {flags}")
    assert all(word in message for word in words), message
    assert digest(pretrained) == before


def test_overwrite_replaces_a_run_and_resume_never_replaces_another(tiny, pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    run("pretrain", f"{tiny} {NANO} --output_dir {folder} --overwrite --max_epoch 1")
    assert not (folder / "checkpoint_0002.pth").exists() and (folder / "notes.txt").exists()
    assert [line["epoch"] for line in metrics(folder)] == [0, 1]
    assert "another run" in refused("pretrain", f"--resume {pretrained}/checkpoint_0001.pth --output_dir {folder}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--root nowhere", "--root nowhere does not exist"),
        ("--resume nothing.pth", "nothing.pth does not exist"),
        ("--pretrained nothing.pth", "nothing.pth do not exist"),
        ("-m vit_nanoo", "Did you mean vit_nano"),
        ("--img_size 30", "--img_size 16 or --img_size 32"),
        ("--img_size 32 32 3", "a height and a width"),
        ("--mask_ratio 0", "masks none"),
        ("--mask_ratio 0.99", "masks all"),
        ("--mask_ratio 1.5", "from 0 to 1"),
        ("--batch_size 128", "--batch_size 65 --grad_accumulate 1"),
        ("--moco_t 0.1", "--moco_t does not apply to --method mae"),
        ("--method simmim --norm_pix_loss", "does not apply"),
        ("--predict_ratio 0.9", "must lie between"),
        ("--method moco --loss_type mae", "contradicts"),
        ("--method byol", "mae, simmim, spark, moco"),
        ("--momentum 0.5", "does not apply to --optimizer adamw"),
        ("-m resnet18 --img_size 70 100", "--img_size 64 96 or --img_size 96 128"),
        ("-m resnet18", "nothing to mask"),
        ("-m resnet18 --patch_size 8", "applies to ViTs"),
        ("-m mobilenetv3_small_050", "--method simmim"),
        ("-m resnet18 --method mae", "needs a plain ViT"),
        ("--mean 0.1 0.2", "2 values for 1 channels"),
        ("--value_range 5 5", "is empty"),
        ("--num_classes 3", "too small"),
        ("--wp_epoch 3", "longer than"),
        ("--eval", "needs weights"),
        ("--fsdp", "there is only one"),
        ("--fsdp -opt lamb", "lamb needs the norms"),
        (f"--fsdp {SMALL_MOCO}", "momentum encoder"),
        ("--device mps", "no such device"),
        ("--timezone Mars/Olympus", "not a time zone"),
    ],
)
def test_a_mistake_ends_in_one_message_and_writes_nothing(flags, words, tiny, tmp_path):
    assert words in refused("pretrain", f"{tiny} -m vit_nano --path_to_save {tmp_path} {flags}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["--method mae --decoder_dim 32 --decoder_depth 1", "--method fastmim", SMALL_MOCO])
def test_frozen_positions_of_a_timm_vit_are_sine_cosine_unless_weights_bring_their_own(method, tiny, tmp_path):
    model = "vit_tiny_patch16_224" if "moco" in method else "test_vit"  # MoCo trains the positions of the latter
    flags = f"{tiny} -m {model} --patch_size 8 {method} --knn_images 0 --max_epoch 1 --output_dir {tmp_path}"
    state = timm.create_model(model, img_size=32, patch_size=8, in_chans=1, num_classes=0).state_dict()
    torch.save(state, tmp_path / "own.pth")
    run("pretrain", f"{flags}/fresh")
    run("pretrain", f"{flags}/loaded --pretrained {tmp_path}/own.pth --mean 0.5 --std 0.5")
    fresh, loaded = (checkpoint(tmp_path / name)["model"]["encoder.pos_embed"] for name in ("fresh", "loaded"))
    assert torch.equal(loaded, state["pos_embed"])
    assert fresh[0, :5, 0].tolist() == pytest.approx([0, *np.sin(range(4))])  # the class token, and the first row
