# Fine-tuning on a tenth of the bundled sample's labels. Add --pretrained.
dataset: sample
label_fraction: 0.1
batch_size: 50
grad_accumulate: 1
base_lr: 5e-3
layer_decay: 1
max_epoch: 30
eval_epoch: 30
crop_min: 1
aa: none
mixup: 0
cutmix: 0
reprob: 0
num_workers: 0
