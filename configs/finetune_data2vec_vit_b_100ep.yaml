# data2vec 2.0's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: data2vec_vit_b
optimizer: adamw
betas: [0.9, 0.95]
base_lr: 5e-4  # a peak of 1e-3
min_lr: 1e-6
layer_decay: 0.65
weight_decay: 0.05
drop_path: 0.1
mixup: 0.7
crop_pct: 0.875
max_epoch: 100
wp_epoch: 6.395  # 16,000 steps
batch_size: 512
grad_accumulate: 1
max_batch_per_gpu: 64
