# SparK (Tian et al. 2023). Add --root.
dataset: imagenet_1k
model: resnet152
method: spark
mask_ratio: 0.6
optimizer: lamb
base_lr: 2e-4
weight_decay: 0.04
weight_decay_end: 0.2
max_grad_norm: 5
drop_path: 0.1
max_epoch: 1600
wp_epoch: 40
batch_size: 512
grad_accumulate: 8
max_batch_per_gpu: 64
