# data2vec 2.0 (Baevski et al. 2022), as its authors released it: 375,300 steps. Add --root.
dataset: imagenet_1k
model: data2vec_vit_b
patch_size: 16
method: data2vec
masks_per_image: 16
mask_ratio: 0.8
mask_adjust: 0.07
target_blocks: 10
cls_weight: 2.56
decoder_dim: 768
decoder_depth: 6
decoder_kernel: 3
teacher_momentum: 0.9998
momentum_steps: 100000
base_lr: 1e-3
weight_decay: 0.05
decay_all: true  # their code marks biases and norms as exempt, and its optimiser passes over the mark
max_epoch: 75
wp_epoch: 10
batch_size: 128
grad_accumulate: 2
max_batch_per_gpu: 16
