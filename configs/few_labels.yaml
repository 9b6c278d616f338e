# Fine-tuning on tens to a few thousand labels. Add --root and --pretrained. Other tasks than classes have no closed
# form: their head first trains alone, in a longer run.
closed_form: true
train_blocks: 2
fixed_views: 4
optimizer: adamw
base_lr: 0.048  # a peak of 3e-3, for the head
encoder_lr: 0.03
layer_decay: 0.9
freeze_norm: true
weight_decay: 0.05
drop_path: 0
batch_size: 16
grad_accumulate: 1
rep_aug: 1
max_epoch: 8
wp_epoch: 1
eval_epoch: 5
ema: 0
crop_min: 0.6
aa: none
mixup: 0
cutmix: 0
reprob: 0
keep_checkpoints: 0  # only the best and the last
