# SparK on the bundled sample, for two cores. Its stride of 32 needs the images enlarged.
dataset: sample
model: convnext_atto
img_size: 64
decoder_dim: 128
mask_ratio: 0.5
optimizer: adamw
base_lr: 8e-3
max_epoch: 10
crop_min: 0.67
batch_size: 64
grad_accumulate: 1
num_workers: 0
print_freq: 100
