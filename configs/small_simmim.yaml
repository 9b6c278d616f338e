# SimMIM on the bundled sample, for two cores.
dataset: sample
model: vit_nano
method: simmim
base_lr: 8e-3
max_epoch: 20
crop_min: 1
hflip: 0
batch_size: 64
grad_accumulate: 1
num_workers: 0
print_freq: 100
