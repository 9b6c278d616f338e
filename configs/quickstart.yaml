# Plain MAE on the bundled sample: about a minute on two cores, offline. small_fast learns more.
dataset: sample
model: vit_nano
mask_ratio: 0.6  # keeps 6 of the 16 patches
batch_size: 64
grad_accumulate: 1
base_lr: 8e-3  # a peak learning rate of 2e-3
max_epoch: 20
crop_min: 1  # so short a run does better without augmentation
hflip: 0
num_workers: 0  # images this small are quicker to crop than to hand over
print_freq: 100
