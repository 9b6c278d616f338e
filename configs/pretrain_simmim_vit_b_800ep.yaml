# SimMIM (Xie et al. 2021). Add --root.
dataset: imagenet_1k
model: vit_b
method: simmim
mask_ratio: 0.6
base_lr: 5e-5
weight_decay: 0.05
max_grad_norm: 5
max_epoch: 800
wp_epoch: 10
batch_size: 1024
grad_accumulate: 2
max_batch_per_gpu: 128
lr_scheduler: step
lr_milestones: 0.875  # epoch 700
drop_path: 0.1
interpolation: bilinear
