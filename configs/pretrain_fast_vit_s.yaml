# MAE with what won benchmarks.race. Not yet run on ImageNet: the learning rate and the length are estimates. Add --root.
model: vit_s
method: mae
norm_pix_loss: true
zero_init: true
mask_ratio: 0.8
predict_ratio: 0.25
decoder_depth: 4
optimizer: muon
base_lr: 3e-4
weight_decay: 0.05
max_epoch: 300
batch_size: 2048
grad_accumulate: 1
max_batch_per_gpu: 256
