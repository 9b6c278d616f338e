# Fine-tuning on about 100 to a few thousand labels: first the head alone, then gently all. Add --root and --pretrained.
train_blocks: 2
fixed_views: 4
optimizer: adamw
base_lr: 0.048  # a peak of 3e-3, for the head
encoder_lr: 0.03
layer_decay: 0.9
freeze_encoder: 0.4
freeze_norm: true
weight_decay: 0.05
drop_path: 0
batch_size: 16
grad_accumulate: 1
rep_aug: 1
max_epoch: 20
wp_epoch: 1
eval_epoch: 5
ema: 0
crop_min: 0.6
aa: none
mixup: 0
cutmix: 0
reprob: 0
