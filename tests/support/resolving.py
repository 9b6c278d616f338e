"""The settings that a command ends up with."""

import contextlib
import importlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

STORED = Path(__file__).parents[1] / "format_1"
COMMANDS = [
    "pretrain --root PACK",
    "pretrain --root PACK -m vit_s --norm_pix_loss --max_epoch 100 --batch_size 64",
    "pretrain --root PACK -m resnet18 --img_dim 1 --img_size 96 128",
    "pretrain --root PACK -m moco_vit_small -opt lars",
    "pretrain --root PACK -m vit_nano --loss_type sim_mae",
    "pretrain --root PACK -m vit_nano --decoder cross --mask_ratio 0.6",
    "pretrain --config quickstart",
    "pretrain --root PACK --config pretrain_mae_vit_b_800ep --batch_size 512 -accu 8",
    "pretrain --root PACK --config pretrain_moco_resnet50_100ep --batch_size 256 -accu 1",
    "pretrain --resume STORED/pretrain/checkpoint_last.pth --max_epoch 9",
    "finetune --root PACK -m vit_t",
    "finetune --root PACK -m convnext_atto --pretrained random",
    "finetune --root PACK -m resnet18 --max_epoch 20",
    "finetune --root PACK --pretrained STORED/export",
    "finetune --config quickstart_finetune --pretrained STORED/finetune/checkpoint_last.pth",
    "lincls PACK -a moco_vit_small --pretrained random --lr 1 3",
    "lincls --config quickstart_lincls --pretrained STORED/pretrain/checkpoint_last.pth --head bn_linear",
]


class Resolved(BaseException):
    pass


def resolve(command, images=1_281_167):
    """Runs the real script up to the point where it has resolved them."""

    def leave(script, settings, sources, *_):
        raise Resolved(sources.values())

    script, *flags = command.replace("PACK", "STORED/pack").replace("STORED", str(STORED)).split()
    as_if_large = mock.patch("selfsight.utils.setup.rules.tasks._count_images", return_value=images)
    as_if_imagenet = mock.patch("selfsight.utils.setup.rules.views.count_images", return_value=images)
    with (
        as_if_large,
        as_if_imagenet,
        tempfile.TemporaryDirectory() as folder,
        mock.patch("selfsight.utils.setup.start.Run", leave),
    ):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                importlib.import_module(f"selfsight.main_{script}").main([*flags, "--output_dir", folder])
        except Resolved as resolved:
            values = {
                flag: value for flag, value in resolved.args[0].items() if flag not in ("num_workers", "output_dir")
            }
    return json.loads(json.dumps(values).replace(str(STORED), "STORED"))
