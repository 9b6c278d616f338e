# The fast MAE recipe on the bundled sample, as scripts/quickstart.sh runs it: offline, and on a CPU.
dataset: sample
model: vit_nano
method: mae
norm_pix_loss: true
zero_init: true
mask_ratio: 0.7  # keeps 4 of the 16 patches
predict_ratio: 0.5
decorrelation: 0.35
optimizer: muon
momentum: 0.85
base_lr: 2e-2  # a peak of 1e-2
weight_decay: 0.3
batch_size: 128
grad_accumulate: 1
max_epoch: 40
eval_epoch: 40
crop_min: 1  # so short a run does better without augmentation
hflip: 0
num_workers: 0  # images this small are quicker to crop than to hand over
print_freq: 100
