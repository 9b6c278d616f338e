# FastMIM (Guo et al. 2022), with ViT-B's usual 12 heads where the authors' code pre-trains with 6. Add --root.
dataset: imagenet_1k
model: vit_b
img_size: 128
patch_size: 16
method: fastmim
mask_ratio: 0.75
base_lr: 1.5e-4
weight_decay: 0.05
max_epoch: 800
wp_epoch: 20
batch_size: 2048
grad_accumulate: 2
max_batch_per_gpu: 256
