#!/usr/bin/env bash
# Pre-trains a small ViT on the bundled images, then measures what that was worth. Needs no GPU and no download.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/install.sh
python=.venv/bin/python
runs=weights/quickstart

$python main_pretrain.py --config quickstart --output_dir $runs/pretrain --overwrite
for script in lincls finetune; do
    command="$python main_$script.py --config quickstart_$script -m vit_nano --pool avg --overwrite"
    $command --pretrained random --output_dir $runs/$script-random
    $command --pretrained $runs/pretrain/encoder --output_dir $runs/$script-pretrained
done

$python - $runs <<'PYTHON'
import json, pathlib, sys

runs = pathlib.Path(sys.argv[1])
def scores(run, key):
    return [line[key] for line in map(json.loads, (runs / run / "metrics.jsonl").open()) if key in line]

rows = {"k-NN, before and after": scores("pretrain", "knn_acc1")}
for title, script in (("linear probe", "lincls"), ("fine-tuned on 600 labels", "finetune")):
    rows[title] = [scores(f"{script}-{start}", "acc1")[-1] for start in ("random", "pretrained")]
print(f"\n{'Accuracy (%)':26}{'random':>8}{'pre-trained':>13}")
for title, row in rows.items():
    print(f"{title:26}{row[0]:8.1f}{row[-1]:13.1f}")
print(f"\nPictures: {runs / 'pretrain' / 'pictures'}\nEncoder:  {runs / 'pretrain' / 'encoder'}")
PYTHON
