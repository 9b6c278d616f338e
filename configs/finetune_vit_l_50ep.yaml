# MAE's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: vit_l
optimizer: adamw
base_lr: 1e-3
min_lr: 1e-6
layer_decay: 0.75
weight_decay: 0.05
drop_path: 0.2
mixup: 0.8
crop_pct: 0.875
max_epoch: 50
wp_epoch: 5
batch_size: 256
grad_accumulate: 4
max_batch_per_gpu: 32
