# MAE (He et al. 2021). Add --root.
dataset: imagenet_1k
model: vit_b
patch_size: 16
method: mae
mask_ratio: 0.75
norm_pix_loss: true
base_lr: 1.5e-4
weight_decay: 0.05
max_epoch: 1600
wp_epoch: 40
batch_size: 1024
grad_accumulate: 4
max_batch_per_gpu: 128
