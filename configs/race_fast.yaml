# The best recipe of benchmarks.race: MAE for a short budget. Add --root and --model.
method: mae
norm_pix_loss: true
zero_init: true
mask_ratio: 0.8
predict_ratio: 0.25
decorrelation: 0.35
decoder_depth: 1
optimizer: muon
momentum: 0.85  # a few hundred steps have no time for a long memory
base_lr: 2e-2  # a peak of 1e-2
weight_decay: 0.3
batch_size: 128
grad_accumulate: 1
max_epoch: 8
crop_min: 1
