# MoCo v3 (Chen et al. 2021). Add --root.
dataset: imagenet_1k
model: moco_vit_conv_small
method: moco
optimizer: adamw
base_lr: 1.5e-4
weight_decay: 0.1
moco_t: 0.2
crop_min: 0.08
max_epoch: 300
wp_epoch: 40
batch_size: 1024
grad_accumulate: 4
max_batch_per_gpu: 128
interpolation: bilinear
decay_all: true
