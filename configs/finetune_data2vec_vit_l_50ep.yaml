# data2vec 2.0's fine-tuning. Add --root and --pretrained.
dataset: imagenet_1k
model: data2vec_vit_l
optimizer: adamw
betas: [0.9, 0.95]
base_lr: 2.5e-4  # a peak of 5e-4
min_lr: 0
layer_decay: 0.75
weight_decay: 0.05
max_grad_norm: 4
drop_path: 0.2
mixup: 0.7
crop_pct: 0.875
max_epoch: 50
wp_epoch: 6.395  # 16,000 steps
batch_size: 256
grad_accumulate: 2
max_batch_per_gpu: 32
