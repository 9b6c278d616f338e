# data2vec 2.0 (Baevski et al. 2022), as its authors released it. Their 375,300 steps are 37.5 epochs. Add --root.
dataset: imagenet_1k
model: data2vec_vit_l
patch_size: 16
method: data2vec
masks_per_image: 16
mask_ratio: 0.75
mask_adjust: 0.1
target_blocks: 18
cls_weight: 1.28
decoder_dim: 1024
decoder_depth: 3
decoder_kernel: 5
teacher_momentum: 0.9998
momentum_steps: 150000
base_lr: 8e-4  # a peak of 4e-4
weight_decay: 0.05
decay_all: true  # their code marks biases and norms as exempt, and its optimiser passes over the mark
max_epoch: 38
wp_epoch: 5
batch_size: 64
grad_accumulate: 2
max_batch_per_gpu: 8
