# MAE's linear probe. Add --root and --pretrained.
dataset: imagenet_1k
model: vit_b
head: bn_linear
optimizer: lars
base_lr: 0.1
max_epoch: 90
wp_epoch: 10
batch_size: 4096
grad_accumulate: 4
max_batch_per_gpu: 512
