# DINOv2's ViT-S continued on small images, for two cores. Add --root.
pretrained: hf-hub:facebook/dinov2-small
img_size: 42
local_crops: 2
local_size: 28
batch_size: 32
grad_accumulate: 1
max_epoch: 1
knn_images: 2000
num_workers: 0
