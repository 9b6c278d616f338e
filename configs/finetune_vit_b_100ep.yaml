# MAE's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: vit_b
optimizer: adamw
base_lr: 5e-4
min_lr: 1e-6
layer_decay: 0.65
weight_decay: 0.05
drop_path: 0.1
mixup: 0.8
crop_pct: 0.875
max_epoch: 100
wp_epoch: 5
batch_size: 1024
grad_accumulate: 1
max_batch_per_gpu: 128
