# A linear probe on the bundled sample. Add --pretrained.
dataset: sample
cache_features: true
base_lr: [0.1, 0.3, 1, 3]
batch_size: 256
max_epoch: 30
eval_epoch: 30
num_workers: 0
print_freq: 100
