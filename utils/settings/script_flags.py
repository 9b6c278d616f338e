"""The settings of the three scripts. A method's or a task's own flags are declared beside it, in its `Options`."""

from dataclasses import dataclass

from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch
from selfsight.utils.settings.input_flags import PooledEncoderFlags, TaskFlags
from selfsight.utils.settings.training_flags import RankFlags, TrainingSettings

BASE_LR = "peak learning rate at an effective batch of 256"
METHOD = "method (a flag of another method is an error; defaults are for vit_b, SparK's for resnet50)"


@dataclass(frozen=True)
class PartialFlags(Section):
    title = "partial training"

    train_blocks: int | str | None = flag(
        "train only the encoder's last N blocks, over a frozen trunk; without it, or with all, every block",
        type=types.count_or_all,
        metavar="N",
        scope=Scope.FIXED,
    )
    lora_rank: int | None = flag(
        "give the frozen blocks LoRA adapters of this rank, and train their LayerNorms; it needs peft",
        type=types.up_to(4096, least=0),
        metavar="R",
        scope=Scope.FIXED,
    )
    fixed_views: int | None = flag(
        "repeat N random views of each image, so that the frozen trunk's outputs can be cached; 0 for fresh views",
        type=types.up_to(1000, least=0),
        metavar="N",
    )
    cache_gb: float | None = flag(
        "the most disk for that cache; a larger one is not made (default: 20, and 0 on a GPU)",
        type=types.amount,
        metavar="X",
        scope=Scope.MACHINE,
    )


@dataclass(frozen=True)
class PretrainSettings(TrainingSettings):
    title = "monitor"

    partial: PartialFlags = PartialFlags()
    base_lr: float = flag(f"{BASE_LR} (dinov2, distill: 1,024)", type=types.amount, metavar="X", title="optimisation")
    knn_images: int = flag("size of the k-NN bank; 0 for off", 10000, type=types.count, metavar="N")
    show: bool = switch("with --eval, also open the pictures in a window", scope=Scope.LAUNCH)
    method: str = flag(
        "infonce, mae, data2vec, dinov2, distill, lejepa, spark, moco, simmim or fastmim",
        type=str.lower,
        scope=Scope.FIXED,
        title=METHOD,
    )
    loss_type: str | None = flag(
        "another spelling of --method mae and --method simmim", choices=["mae", "sim_mae"], title=METHOD
    )


@dataclass(frozen=True)
class LabelFlags(TaskFlags):
    metric: str = flag(
        "which one chooses the best checkpoint; each task has its own first", "acc1", type=str.lower, metavar="NAME"
    )
    test_root: str | None = flag(
        "test data kept elsewhere. It chooses nothing, and is scored at the end",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
        title="data",
    )
    folds: int | None = flag(
        "also cross-validate, in K folds; 0 to hold out a tenth instead (default: 5, or 10 on cached features, for "
        "under 1,000 labels without a validation set)",
        type=types.number(int, "0, or a whole number from 2 to 100", lambda value: value == 0 or 2 <= value <= 100),
        metavar="K",
        scope=Scope.FIXED,
        title="data",
    )
    label_fraction: float = flag(
        "train on a fixed, class-balanced fraction of the labels",
        1.0,
        type=types.positive_fraction,
        metavar="X",
        title="data",
    )


@dataclass(frozen=True)
class SupervisedSettings(TrainingSettings):
    encoder: PooledEncoderFlags = PooledEncoderFlags()
    labels: LabelFlags = LabelFlags()


@dataclass(frozen=True)
class FinetuneSettings(SupervisedSettings):
    title = "fine-tuning (defaults are for vit_b, resnet50 and convnext_small)"

    partial: PartialFlags = PartialFlags()
    base_lr: float = flag(BASE_LR, type=types.amount, metavar="X", title="optimisation")
    unlabelled: str | None = flag(
        "classify, segment: images without labels to learn from too, in any form that --root takes",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
        title="data",
    )
    closed_form: bool = switch(
        "classify: a head on four blocks' features, fitted in closed form. Training must then beat that fit",
        scope=Scope.FIXED,
    )
    layer_decay: float = flag(
        "each layer's learning rate, as a fraction of the next one's; 1 without --pretrained",
        aliases=["--lr_scale"],
        type=types.positive_fraction,
        metavar="X",
    )
    encoder_lr: float = flag(
        "the encoder's learning rate, as a fraction of the head's", 1.0, type=types.fraction, metavar="X"
    )
    freeze_encoder: float = flag(
        "fraction of the run in which only the head learns", 0.0, type=types.fraction, metavar="X"
    )
    freeze_norm: bool = switch("keep the BatchNorm statistics of --pretrained, as few images need")
    aa: str | None = flag(
        "automatic augmentation: rand-m9-mstd0.5-inc1 and the like, trivial, or none", metavar="POLICY"
    )
    reprob: float = flag("chance of random erasing", 0.25, type=types.fraction, metavar="X")
    rep_aug: int = flag("augmented copies of an image in a batch", 1, type=types.up_to(1000, least=0), metavar="N")


@dataclass(frozen=True)
class SpawningRankFlags(RankFlags):
    multiprocessing_distributed: bool = switch(
        "start one process per GPU; --world_size and --rank then count nodes, and -j a node's workers",
        scope=Scope.LAUNCH,
    )


@dataclass(frozen=True)
class ProbeSettings(SupervisedSettings):
    title = "probe"

    ranks: SpawningRankFlags = SpawningRankFlags()
    base_lr: tuple[float, ...] = flag(
        f"{BASE_LR}; each trains a head", type=types.positive, nargs="+", metavar="X", title="optimisation"
    )
    head: str = flag(
        "a linear layer (MoCo v3's protocol), BatchNorm before it (MAE's), or attention over the patches",
        "linear",
        choices=["linear", "bn_linear", "attentive"],
        scope=Scope.FIXED,
    )
    cache_features: bool = switch("encode each image once, without augmentation, and train on the features")
    knn: bool = switch("report k-NN accuracy before the probe; with --eval, in place of it")
