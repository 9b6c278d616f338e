"""Commands for the authors' scripts, with the flags of their published recipes."""

import importlib
import shlex

import pytest
from running import refused, run

from selfsight.utils.errors import UserError

CASES = {
    "mae": (
        "pretrain",
        "--job_dir OUT --nodes 8 --use_volta32 --batch_size 64 --model mae_vit_large_patch16 --norm_pix_loss "
        "--mask_ratio 0.75 --epochs 800 --warmup_epochs 40 --blr 1.5e-4 --weight_decay 0.05 --data_path 'my data'",
        {
            "batch_size": 4096,
            "grad_accumulate": 1,
            "model": "vit_l",
            "max_epoch": 800,
            "base_lr": 1.5e-4,
            "root": "my data",
            "norm_pix_loss": True,
            "output_dir": "OUT",
        },
    ),
    "absolute lr": (
        "pretrain",
        "--data_path D --lr 1e-3 --accum_iter 2",
        {"batch_size": 512, "base_lr": 2.5e-4, "max_epoch": 400},
    ),
    "mae fine-tuning": (
        "finetune",
        "--accum_iter 4 --batch_size 32 --model vit_base_patch16 --finetune W.pth --epochs 100 --blr 5e-4 "
        "--layer_decay 0.65 --reprob 0.25 --mixup 0.8 --cutmix 1.0 --dist_eval --data_path D --color_jitter 0.4",
        {"batch_size": 256, "grad_accumulate": 4, "model": "vit_b", "pretrained": "W.pth", "cutmix": 1, "wp_epoch": 5},
    ),
    "mae probe": (
        "lincls",
        "--batch_size 512 --model vit_base_patch16 --cls_token --finetune W.pth --epochs 90 --blr 0.1 --data_path D",
        {"batch_size": 4096, "head": "bn_linear", "pool": "token", "base_lr": [0.1]},
    ),
    "moco": (
        "pretrain",
        "-a vit_small -b 1024 --optimizer=adamw --lr=1.5e-4 --weight-decay=.1 --epochs=300 --warmup-epochs=40 "
        "--stop-grad-conv1 --moco-m-cos --moco-t=.2 --dist-url tcp://127.0.0.1:1 --multiprocessing-distributed "
        "--world-size 1 --rank 0 D",
        {
            "method": "moco",
            "model": "moco_vit_small",
            "batch_size": 1024,
            "base_lr": 1.5e-4,
            "moco_t": 0.2,
            "root": "D",
            "decay_all": True,
        },
    ),
    "spark": (
        "pretrain",
        "--exp_name=x --data_path=D --model=convnext_small --bs=512 --sbn=0 --mask=0.5 --ep=400 --ada=0.95",
        {"method": "spark", "batch_size": 512, "mask_ratio": 0.5, "max_epoch": 400, "sbn": False, "betas": [0.9, 0.95]},
    ),
    "spark fine-tuning": (
        "finetune",
        "--exp_name x --exp_dir OUT --data_path D --model resnet50 --resume_from W.pth --lr_scale 0.7",
        {"pretrained": "W.pth", "layer_decay": 0.7, "output_dir": "OUT", "batch_size": 1024, "grad_accumulate": 2},
    ),
    "spark's zeros": ("pretrain", "--data_path D --ep 4 --wd 0.05 --wde 0", {"weight_decay_end": 0.05}),
    "huge": ("pretrain", "--data_path D --model mae_vit_huge_patch14", {"model": "vit_h", "patch_size": 14}),
}


def answer(script, flags):
    with pytest.raises(UserError) as error:
        importlib.import_module(f"selfsight.main_{script}").build_parser().parse(shlex.split(flags))
    return str(error.value)


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_a_command_with_the_same_meaning(case, monkeypatch):
    script, flags, expected = CASES[case]
    monkeypatch.setenv("WORLD_SIZE", "8")
    lines = answer(script, flags).splitlines()
    settings = importlib.import_module(f"selfsight.main_{script}").build_parser().parse(shlex.split(lines[1])[1:])
    assert {name: settings[name] for name in expected} == expected
    assert [line for line in lines if "Left out" in line] == [
        "Left out, as there is no such flag here: --color_jitter."
    ] * ("jitter" in flags)


@pytest.mark.parametrize(
    "flags",
    [
        "-a resnet10t -b 16 --epochs 1 --warmup-epochs 0 --moco-mlp-dim 32 {}",
        "--data_path {} --model convnext_atto --bs 16 --ep 1",
    ],
)
def test_the_answer_runs(flags, clothes, tmp_path):
    command = answer("pretrain", flags.format(clothes)).splitlines()[1].partition(" --")[2]
    command += " --decoder_dim 32" * ("--data_path" in flags)
    run("pretrain", f"--{command} --img_size 64 --knn_images 0 --num_workers 0 --output_dir {tmp_path}")


@pytest.mark.parametrize(("script", "flags"), [("pretrain", "--teacher T -m resnet18"), ("lincls", "--pretrained W")])
def test_one_of_their_flags_among_ours_is_a_slip(script, flags):
    assert "no flag --data_path. Here it is --root" in refused(script, f"--data_path D {flags}")


def test_all_unknown_flags_are_named_at_once(tmp_path):
    message = refused("pretrain", "--root D --epochs 3 --sed 1 --wobble -acc 2")
    for words in ("--epochs. Here it is --max_epoch", "Did you mean --seed?", "no flag --wobble", "no flag -acc"):
        assert words in message
    (tmp_path / "a.yaml").write_text("epochs: 3\nsed: 1\n")
    assert "line 2" in (message := refused("pretrain", f"--config {tmp_path}/a.yaml")) and "--max_epoch" in message
