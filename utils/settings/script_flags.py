"""The settings of the three scripts. A method's or a task's own flags are declared beside it, in its `Options`."""

from dataclasses import dataclass

from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch
from selfsight.utils.settings.input_flags import PooledEncoderFlags, TaskFlags
from selfsight.utils.settings.training_flags import RankFlags, TrainingSettings

BASE_LR = "peak learning rate for an effective batch of 256 images, which is then scaled to the actual batch"
METHOD = "method (another method's flag is an error; the defaults shown are for vit_b, or resnet50 with spark)"


@dataclass(frozen=True)
class PartialFlags(Section):
    title = "partial training"

    train_blocks: int | str | None = flag(
        "train only the encoder's last N blocks, and freeze the rest; all trains every block (default: all)",
        type=types.count_or_all,
        metavar="N",
        scope=Scope.FIXED,
    )
    lora_rank: int | None = flag(
        "add LoRA adapters of this rank to the frozen blocks, and train their LayerNorms too. Needs the peft package",
        type=types.up_to(4096, least=0),
        metavar="R",
        scope=Scope.FIXED,
    )
    fixed_views: int | None = flag(
        "reuse N random augmentations of each image, so that the outputs of the frozen blocks can be cached; 0 draws "
        "new ones in every epoch",
        type=types.up_to(1000, least=0),
        metavar="N",
    )
    cache_gb: float | None = flag(
        "disk limit in GB for the cached outputs of the frozen blocks. If they need more, nothing is cached (default: "
        "20 on a CPU, and 0 on a GPU)",
        type=types.amount,
        metavar="X",
        scope=Scope.MACHINE,
    )


@dataclass(frozen=True)
class PretrainSettings(TrainingSettings):
    title = "evaluation during pre-training"

    partial: PartialFlags = PartialFlags()
    base_lr: float = flag(
        f"{BASE_LR}. For dinov2 and distill, the reference batch is 1,024",
        type=types.amount,
        metavar="X",
        title="optimisation",
    )
    knn_images: int = flag(
        "maximum number of training images that the k-NN evaluation searches; 0 turns it off",
        10000,
        type=types.count,
        metavar="N",
    )
    show: bool = switch("with --eval, also show the reconstructed images in a window", scope=Scope.LAUNCH)
    method: str = flag(
        "the pre-training method: infonce, mae, data2vec, dinov2, distill, lejepa, spark, moco, simmim or fastmim",
        type=str.lower,
        scope=Scope.FIXED,
        title=METHOD,
    )
    loss_type: str | None = flag(
        "another way to choose the method: mae means --method mae, and sim_mae means --method simmim",
        choices=["mae", "sim_mae"],
        title=METHOD,
    )


@dataclass(frozen=True)
class LabelFlags(TaskFlags):
    metric: str = flag(
        "the validation metric that chooses the best checkpoint (default: the task's first, such as acc1 for classify)",
        "acc1",
        type=str.lower,
        metavar="NAME",
    )
    test_root: str | None = flag(
        "test data that is kept outside --root. It is scored at the end, and never used to choose a checkpoint",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
        title="data",
    )
    folds: int | None = flag(
        "score by K-fold cross-validation; 0 holds out a tenth of the images instead (default: 5 if there are under "
        "1,000 labels and no validation set, or 10 on cached features)",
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
    accept_similar_labels: bool = switch(
        "train even though a rare label looks like a misspelling of another", scope=Scope.LAUNCH, title="data"
    )


@dataclass(frozen=True)
class SupervisedSettings(TrainingSettings):
    encoder: PooledEncoderFlags = PooledEncoderFlags()
    labels: LabelFlags = LabelFlags()


@dataclass(frozen=True)
class FinetuneSettings(SupervisedSettings):
    title = "fine-tuning (the defaults shown are for classifying with vit_b, resnet50 and convnext_small)"

    partial: PartialFlags = PartialFlags()
    base_lr: float = flag(BASE_LR, type=types.amount, metavar="X", title="optimisation")
    unlabelled: str | None = flag(
        "classify, segment: unlabelled images to learn from as well, in any form that --root takes",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
        title="data",
    )
    closed_form: bool = switch(
        "classify: first fit a linear head on the features of four blocks, by ridge regression. The result of further "
        "training is kept only if it scores better",
        scope=Scope.FIXED,
    )
    layer_decay: float = flag(
        "layer-wise learning rate decay: each layer's learning rate is X times that of the layer after it. Without "
        "--pretrained it defaults to 1",
        aliases=["--lr_scale"],
        type=types.positive_fraction,
        metavar="X",
    )
    encoder_lr: float = flag(
        "the encoder's learning rate, as a fraction of the head's", 1.0, type=types.fraction, metavar="X"
    )
    freeze_encoder: float = flag(
        "keep the encoder frozen for this fraction of the run, so that only the head learns",
        0.0,
        type=types.fraction,
        metavar="X",
    )
    freeze_norm: bool = switch(
        "keep the BatchNorm statistics of --pretrained fixed, which helps when there are few images"
    )
    aa: str | None = flag(
        "automatic augmentation: a timm policy such as rand-m9-mstd0.5-inc1, trivial for TrivialAugment, or none",
        metavar="POLICY",
    )
    reprob: float = flag("probability of random erasing", 0.25, type=types.fraction, metavar="X")
    rep_aug: int = flag(
        "repeated augmentation: the number of differently augmented copies of each image in a batch",
        1,
        type=types.up_to(1000, least=0),
        metavar="N",
    )


@dataclass(frozen=True)
class SpawningRankFlags(RankFlags):
    multiprocessing_distributed: bool = switch(
        "start one process per GPU without a launcher. --world_size and --rank then count nodes, and -j counts the "
        "workers of a whole node",
        scope=Scope.LAUNCH,
    )


@dataclass(frozen=True)
class ProbeSettings(SupervisedSettings):
    title = "probe (on under 100,000 of your own images, a classifier defaults to bn_linear with --cache_features)"

    ranks: SpawningRankFlags = SpawningRankFlags()
    base_lr: tuple[float, ...] = flag(
        f"{BASE_LR}. Several values train one head each",
        type=types.positive,
        nargs="+",
        metavar="X",
        title="optimisation",
    )
    head: str = flag(
        "the probe's head: linear is one linear layer, as in MoCo v3; bn_linear puts BatchNorm before it, as in MAE; "
        "attentive pools the patches by attention",
        "linear",
        choices=["linear", "bn_linear", "attentive"],
        scope=Scope.FIXED,
    )
    cache_features: bool = switch(
        "encode each image once, without augmentation, and train the head on the cached features"
    )
    knn: bool = switch("also report k-NN accuracy, before the probe trains. With --eval, report only k-NN accuracy")
