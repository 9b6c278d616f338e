"""What the flags of the authors' MAE, MoCo v3 and SparK are called here. Only names: values and defaults differ."""

# Our flag: theirs. No flag means another thing in another of the three.
RENAMED = {
    "root": "data_path",
    "output_dir": "exp_dir job_dir",
    "model": "a arch",
    "img_size": "input_size",
    "batch_size": "b bs",
    "grad_accumulate": "accum_iter",
    "base_lr": "blr lr learning_rate",
    "max_epoch": "epochs ep",
    "wp_epoch": "warmup_epochs wp_ep",
    "optimizer": "opt",
    "weight_decay": "wd",
    "weight_decay_end": "wde",
    "max_grad_norm": "clip_grad clip",
    "mask_ratio": "mask",
    "drop_path": "dp",
    "layer_decay": "lr_scale",
    "num_classes": "nb_classes",
    "num_workers": "j workers dataloader_workers",
    "pretrained": "finetune init_weight",
    "print_freq": "p",
}
OUR_NAME = {theirs: ours for ours, names in RENAMED.items() for theirs in names.split()}
NAMES_ONLY = (
    "If the command was written for another repository, renaming is not enough: the defaults differ, --batch_size "
    "counts all GPUs, and --base_lr is scaled by the batch. The published recipes are in configs/, for --config."
)
