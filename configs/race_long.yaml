# The settings of pretrain_fast_vit_s and _b, at the size of benchmarks.race's long race. Add --root and --model.
method: mae
norm_pix_loss: true
zero_init: true
mask_ratio: 0.8
predict_ratio: 0.25
decoder_depth: 1
optimizer: muon
base_lr: 1e-2  # a peak of 5e-3
weight_decay: 0.05
max_epoch: 45
batch_size: 128
grad_accumulate: 1
crop_min: 1
