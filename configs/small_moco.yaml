# MoCo v3 on the bundled sample, for two cores.
dataset: sample
model: vit_nano
method: moco
moco_dim: 128
moco_mlp_dim: 512
moco_m: 0.95
base_lr: 4e-3
max_epoch: 15
crop_min: 0.5
batch_size: 128
grad_accumulate: 1
num_workers: 0
print_freq: 100
