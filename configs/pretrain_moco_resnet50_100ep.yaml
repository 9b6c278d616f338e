# MoCo v3 (Chen et al. 2021). Add --root.
dataset: imagenet_1k
model: resnet50
method: moco
optimizer: lars
base_lr: 0.6
weight_decay: 1e-6
moco_t: 1
crop_min: 0.2
max_epoch: 100
wp_epoch: 10
batch_size: 1024
grad_accumulate: 4
max_batch_per_gpu: 128
interpolation: bilinear
