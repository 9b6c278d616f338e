"""The runs that scripts/soak.py kills: a tiny one of every method, every task and every way to use few labels."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from selfsight.data.readers.builtin import open_built_in
from selfsight.models.methods import METHODS
from selfsight.models.tasks import TASKS
from selfsight.utils.settings.declaration import field_names

SHARED = "--img_dim 1 --img_size 32 --batch_size 4 -accu 2 --max_epoch 3 --eval_epoch 1 --save_steps 2 --print_freq 1"
NANO = "-m vit_nano --patch_size 8"
# A method gets those that it has.
SMALL_OPTIONS = {"decoder_dim": 32, "decoder_depth": 1, "moco_mlp_dim": 64, "prototypes": 32, "head_dim": 32}
SMALL_OPTIONS |= {"bottleneck_dim": 16, "local_crops": 2, "masks_per_image": 2, "mask_block": 2, "teacher_size": 32}
ENCODERS = {
    "spark": "-m convnext_atto --img_size 64 --drop_path 0.1",
    "data2vec": "-m data2vec_vit_nano --patch_size 8",
}
LABEL_COLUMNS = {"classify": "kind", "multilabel": "dark wide", "regress": "mean area"}  # other tasks read folders
TRAINING, VALIDATION, UNLABELLED = 24, 8, 16


def every_run(inputs: Path) -> dict[str, str]:
    """Each one's script and flags, by its name."""
    weights, table, few = inputs / "published", inputs / "table.csv", inputs / "few.csv"
    classes = f"--root {table} --label_column kind"
    runs = {}
    for name, method in METHODS.items():
        options = SMALL_OPTIONS | {"teacher": weights}
        own = " ".join(f"--{flag} {options[flag]}" for flag in field_names(method.Options) if flag in options)
        runs[name] = f"main_pretrain.py --method {name} {classes} {ENCODERS.get(name, NANO)} {own}"
    runs["cross_fsdp"] = f"{runs['mae']} --decoder cross --fsdp"
    runs["muon_ema"] = f"{runs['mae']} -opt muon --ema 0.9"
    for task in TASKS:
        data = f"{table} --label_column {LABEL_COLUMNS[task]}" if task in LABEL_COLUMNS else inputs / "scenes"
        runs[f"finetune_{task}"] = f"main_finetune.py --task {task} --root {data} {NANO} --ema 0.9"
        runs[f"lincls_{task}"] = f"main_lincls.py --task {task} --root {data} {NANO} --pretrained random"
    runs["lincls_lrs"] = f"{runs['lincls_classify']} --lr 0.1 1"
    few_labels = f"main_finetune.py --config few_labels --pretrained {weights} --fixed_views 2"
    runs["few_labels"] = f"{few_labels} --root {few} --label_column kind --folds 2"
    runs["few_labels_regress"] = f"{few_labels} --root {few} --label_column mean --task regress --folds 2"
    runs["unlabelled_classes"] = f"{runs['few_labels']} --unlabelled {inputs}/pool"
    runs["unlabelled_masks"] = f"{few_labels} --root {inputs}/scenes --task segment --unlabelled {inputs}/pool"
    runs["adapt"] = f"main_pretrain.py --config adapt --pretrained {weights} {classes} --fixed_views 2"
    return {name: command.replace(".py ", f".py {SHARED} --num_workers 1 ", 1) for name, command in runs.items()}


def write_inputs(inputs: Path) -> None:
    """Images of the bundled sample with every kind of target, and random weights as timm would publish them."""
    images, rows = open_built_in("sample").train, []
    for item in range(TRAINING + VALIDATION + UNLABELLED):
        grey = np.asarray(Image.fromarray(images.decode(item).pixels[..., 0]).resize((32, 32)))
        split = "train" if item < TRAINING else "val" if item < TRAINING + VALIDATION else None
        arrays = {"images": grey, "masks": grey // 90, "depth": 500 + 9 * grey.astype(np.uint16)}
        files = {f"scenes/{split}/{kind}": array for kind, array in arrays.items()} if split else {"pool": grey}
        for folder, array in files.items():
            (inputs / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(inputs / folder / f"{item}.png")
        if split:
            targets = ["abc"[item % 3], int(grey.mean() < 70), item % 2, round(grey.mean(), 2), (grey > 0).sum()]
            rows.append([f"scenes/{split}/images/{item}.png", *map(str, targets), split])
    rows.insert(0, ["path", "kind", "dark", "wide", "mean", "area", "split"])
    (inputs / "table.csv").write_text("\n".join(",".join(row) for row in rows))
    (inputs / "few.csv").write_text("\n".join(",".join(row[:-1]) for row in rows))
    (inputs / "scenes" / "classes.txt").write_text("background\ngrey\nbright\n")
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), inputs / "published", safe_serialization=True)
