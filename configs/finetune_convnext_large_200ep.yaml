# SparK's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: convnext_large
optimizer: adamw
base_lr: 1e-4
layer_decay: 0.7
weight_decay: 0.02
drop_path: 0.5
mixup: 0.8
rep_aug: 3
ema: 0.9999
crop_pct: 0.95
max_epoch: 200
wp_epoch: 10
batch_size: 512
grad_accumulate: 8
max_batch_per_gpu: 64
