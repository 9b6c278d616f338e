"""Flags of the authors' scripts get their names here, and no command is made up for them."""

import pytest
from running import refused


@pytest.mark.parametrize(
    ("script", "flags", "names"),
    [
        ("pretrain", "--data_path D --blr 1e-4 --accum_iter 2", "--root --base_lr --grad_accumulate"),
        ("pretrain", "-a vit_small --epochs=300 --warmup-epochs=40 --moco-m-cos D", "--model --max_epoch --wp_epoch"),
        ("pretrain", "--exp_name=x --data_path=D --bs=0 --dp 0 --clip -1", "--batch_size --drop_path --max_grad_norm"),
        ("finetune", "--batch-size 128 --data-path D --epochs 100 --resume W.pth", "--root --max_epoch"),
    ],
)
def test_an_official_command_gets_names_and_no_values(script, flags, names):
    message = refused(script, flags)
    assert all(f"Here it is {name}:" in message for name in names.split())
    assert "renaming is not enough" in message and "written for official" not in message


@pytest.mark.parametrize(("script", "flags"), [("pretrain", "--teacher T -m resnet18"), ("lincls", "--pretrained W")])
def test_one_of_their_flags_among_ours_is_a_slip(script, flags):
    assert "no flag --data_path. Here it is --root" in refused(script, f"--data_path D {flags}")


def test_all_unknown_flags_are_named_at_once(tmp_path):
    message = refused("pretrain", "--root D --epochs 3 --sed 1 --wobble -acc 2")
    for words in ("--epochs. Here it is --max_epoch", "Did you mean --seed?", "no flag --wobble", "no flag -acc"):
        assert words in message
    (tmp_path / "a.yaml").write_text("epochs: 3\nsed: 1\n")
    assert "line 2" in (message := refused("pretrain", f"--config {tmp_path}/a.yaml")) and "--max_epoch" in message
