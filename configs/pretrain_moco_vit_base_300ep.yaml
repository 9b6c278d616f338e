# MoCo v3 (Chen et al. 2021). Add --root.
dataset: imagenet_1k
model: moco_vit_base
method: moco
optimizer: adamw
base_lr: 1.5e-4
weight_decay: 0.1
moco_t: 0.2
crop_min: 0.08
max_epoch: 300
wp_epoch: 40
batch_size: 512
grad_accumulate: 8
max_batch_per_gpu: 64
interpolation: bilinear
decay_all: true
