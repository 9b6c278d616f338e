# SparK's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: resnet101
optimizer: lamb
loss: bce
base_lr: 1e-3
layer_decay: 0.8
weight_decay: 0.02
drop_path: 0.2
mixup: 0.1
ema: 0.9999
crop_pct: 0.95
max_epoch: 300
wp_epoch: 5
batch_size: 1024
grad_accumulate: 2
max_batch_per_gpu: 128
