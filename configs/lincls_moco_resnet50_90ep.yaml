# MoCo v3's linear probe. Add --root and --pretrained.
dataset: imagenet_1k
model: resnet50
head: linear
optimizer: sgd
base_lr: 0.1
max_epoch: 90
batch_size: 1024
grad_accumulate: 1
max_batch_per_gpu: 128
interpolation: bilinear
