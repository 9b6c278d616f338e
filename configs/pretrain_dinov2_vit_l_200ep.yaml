# DINOv2's ViT-L/16 on ImageNet-1k (Oquab et al. 2023). Their 100 epochs of 1,250 steps are 200 over the data. Add --root.
dataset: imagenet_1k
model: vit_l
patch_size: 16
method: dinov2
targets: centring
prototypes: 65536
teacher_momentum: 0.992
layer_decay: 0.9
drop_path: 0.3
base_lr: 4e-3
weight_decay: 0.04
weight_decay_end: 0.4
max_epoch: 200
wp_epoch: 20
batch_size: 512
grad_accumulate: 4
max_batch_per_gpu: 64
