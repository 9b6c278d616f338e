# A ResNet-18 distilled into a smaller ConvNet on small images, for two cores. Add --root.
model: resnet10t
img_size: 32
teacher: hf-hub:timm/resnet18.a1_in1k
teacher_size: 64
base_lr: 6e-3  # a peak of 2e-3
crop_min: 0.5
batch_size: 128
grad_accumulate: 1
max_epoch: 7
knn_images: 2000
num_workers: 0
