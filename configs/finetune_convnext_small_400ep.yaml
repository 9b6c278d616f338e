# SparK's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: convnext_small
optimizer: adamw
base_lr: 2e-4
layer_decay: 0.7
weight_decay: 0.01
drop_path: 0.3
mixup: 0.8
rep_aug: 3
ema: 0.9999
crop_pct: 0.95
max_epoch: 400
wp_epoch: 20
batch_size: 512
grad_accumulate: 8
max_batch_per_gpu: 64
