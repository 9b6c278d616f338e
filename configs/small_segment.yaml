# A linear segmentation probe on DINOv2's ViT-S, for main_lincls.py on two cores. Add --root.
task: segment
pretrained: hf-hub:facebook/dinov2-small
img_size: [168, 224]
cache_features: true
base_lr: [0.08, 0.16]  # peaks of 5e-3 and 1e-2
max_epoch: 15
eval_epoch: 15
num_workers: 0
