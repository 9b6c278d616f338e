# A linear depth probe on DINOv2's ViT-S, for main_lincls.py on two cores. Add --root.
task: depth
pretrained: hf-hub:facebook/dinov2-small
img_size: [126, 168]
cache_features: true
base_lr: [0.016, 0.048]  # peaks of 1e-3 and 3e-3
max_epoch: 25
eval_epoch: 25
num_workers: 0
