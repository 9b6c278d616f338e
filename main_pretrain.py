"""Pre-train a vision encoder on unlabelled images, from scratch, from weights or from a teacher."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings import cli, flags, types
from selfsight.utils.settings.settings import Scope, Settings, Source
from selfsight.utils.setup.launch import run_script

RECIPE = {"batch_size": 256, "eval_epoch": 20}  # of every method, unless its own says otherwise


def build_parser() -> cli.Parser:
    example = "torchrun --nproc_per_node=8 main_pretrain.py --root IMAGES -m vit_b --norm_pix_loss"
    parser = cli.Parser(__doc__, example, script="pretrain")
    flags.add_training(parser)
    group = parser.group("method (a flag of another method is an error; defaults are for vit_b, SparK's for resnet50)")
    add = group.add
    size: dict[str, Any] = {"metavar": "N", "scope": Scope.FIXED}
    add(
        "--method",
        type=str.lower,
        scope=Scope.FIXED,
        help="mae, dinov2, distill, spark, moco, simmim or fastmim",
    )
    add("--loss_type", choices=["mae", "sim_mae"], help="another spelling of --method mae and --method simmim")
    add("--mask_ratio", type=types.fraction, metavar="X", help="fraction of each image that is masked")
    group.switch("--norm_pix_loss", default=None, help="predict each patch with its mean and std removed")
    add("--decoder", choices=["self", "cross"], scope=Scope.FIXED, help="self-attention, or CrossMAE's cheaper decoder")
    add("--decoder_dim", type=types.up_to(8192), help="the decoder's width", **size)
    add("--decoder_depth", type=types.up_to(128), help="the decoder's blocks", **size)
    add("--decoder_heads", type=types.up_to(256), help="the decoder's attention heads", **size)
    add(
        "--predict_ratio",
        type=types.positive_fraction,
        metavar="X",
        help="MAE: predict only this fraction of the patches (default: all masked ones; 0.25 with --decoder cross)",
    )
    group.switch("--zero_init", default=None, help="MAE: start every block as the identity, which learns sooner")
    add(
        "--decorrelation",
        type=types.amount,
        metavar="X",
        help="MAE: weight of a loss that keeps the pooled features' channels from repeating each other",
    )
    add("--moco_dim", type=types.up_to(32768), help="width of queries and keys", **size)
    add("--moco_mlp_dim", type=types.up_to(32768), help="hidden width of the projector and the predictor", **size)
    add("--moco_m", type=types.fraction, metavar="X", help="the key encoder's first momentum; it rises to 1")
    add("--moco_t", type=types.positive, metavar="X", help="temperature of the contrastive loss")
    _add_dinov2(parser)
    group = parser.group("distillation")
    group.add(
        "--teacher",
        type=types.path,
        metavar="SOURCE",
        scope=Scope.INPUT_PATH,
        help="any weights, as for --pretrained; this alone selects --method distill",
    )
    group.add("--teacher_model", metavar="NAME", help="as --model, for a teacher's file that does not name it")
    group.add(
        "--teacher_size",
        type=types.up_to(16384),
        help="the short side that it sees (default: its own; 224 for DINOv2)",
        **size,
    )
    group = parser.group("monitor")
    group.add("--knn_images", type=types.count, default=10000, metavar="N", help="size of the k-NN bank; 0 for off")
    group.switch("--show", scope=Scope.LAUNCH, help="with --eval, also open the pictures in a window")
    return parser


def _add_dinov2(parser: cli.Parser) -> None:
    group = parser.group("DINOv2 (with --pretrained its defaults are gentler: see docs/dinov2.md)")
    add, fraction = group.add, partial(group.add, type=types.fraction, metavar="X")
    size = partial(group.add, type=types.up_to(2**20), metavar="N", scope=Scope.FIXED)
    add(
        "--local_crops",
        type=types.up_to(64, least=0),
        metavar="N",
        help="small crops of each image, beside the two global ones",
    )
    add("--local_size", type=types.up_to(16384), metavar="N", help="their side: 3/7 of --img_size, in whole patches")
    add("--targets", choices=["centring", "sinkhorn"], help="how the teacher is kept from using only a few prototypes")
    size("--prototypes", help="outputs of the head")
    size("--head_dim", type=types.up_to(32768), help="hidden width of the head")
    size("--bottleneck_dim", type=types.up_to(8192), help="width of a prototype")
    group.switch("--separate_heads", default=None, scope=Scope.FIXED, help="give the patches a head of their own")
    size("--patch_prototypes", help="outputs of that head (default: --prototypes)")
    size("--patch_bottleneck_dim", type=types.up_to(8192), help="width of its prototypes (default: --bottleneck_dim)")
    fraction("--teacher_momentum", help="the teacher's first momentum; it rises to 1")
    add(
        "--teacher_temperature",
        type=types.number(float, "a number of 0.02 or more", lambda value: value >= 0.02),
        metavar="X",
        help="reached from 0.04",
    )
    fraction("--temperature_warm_up", help="fraction of the run that this takes")
    fraction("--freeze_prototypes", help="fraction of the run before the prototypes learn")
    fraction("--freeze_encoder", help="fraction of the run in which only the heads learn")
    add(
        "--layer_decay",
        type=types.positive_fraction,
        metavar="X",
        help="each layer's learning rate, as a fraction of the next one's",
    )


def apply_loss_type(settings: Settings) -> None:
    """--loss_type is another spelling of --method."""
    if loss_type := settings.peek("loss_type"):
        method = {"mae": "mae", "sim_mae": "simmim"}[loss_type]
        if settings.source("method") == settings.source("loss_type") and settings.peek("method") != method:
            raise UserError(f"--loss_type {loss_type} contradicts --method {settings.method}. Keep one of them.")
        settings.offer(settings.source("loss_type"), method=method)
        settings.withdraw("loss_type")


def warn_about_small_batches(settings: Settings, per_rank: int) -> None:
    if settings.decorrelation and per_rank < 16:
        log.warning(f"--decorrelation works within a rank's micro-batch, and {per_rank} images are too few for it.")
    if settings.method == "dinov2" and per_rank == 1 and not settings.eval:
        log.warning("KoLeo works within a rank's micro-batch, so with one image it is off. Raise --batch_size.")


def pretrain(settings: Settings, stop: StopRequest) -> None:
    # Imported here, since torch takes seconds: --help is instant, and a signal during the import is caught.
    from selfsight.engine_pretrain import (
        build_method,
        check_teacher,
        evaluate_weights,
        load_teacher,
        offer_teachers_input,
        settle_method,
        training_view,
    )
    from selfsight.models.methods import find_method
    from selfsight.utils.evaluation.monitor import Monitor
    from selfsight.utils.setup.inputs import encoder_spec, open_data
    from selfsight.utils.setup.run import start_run

    apply_loss_type(settings)
    if settings.show and not settings.eval:
        raise UserError("--show opens the pictures of --eval. Add --eval, or leave it out.")
    if settings.method:
        settings.offer(Source.RECIPE, img_size=[find_method(settings.method).default_img_size])
    offer_teachers_input(settings)

    with start_run("pretrain", settings, stop) as run:
        kind, spec = settle_method(run), encoder_spec(settings)
        run.apply_recipe(RECIPE | kind.recipe(spec, settings.as_dict()))
        warn_about_small_batches(settings, settings.batch_size // run.job.world.size)
        teacher = load_teacher(settings, run.job.world) if settings.teacher else None
        method = build_method(kind, spec, settings, run.weights, teacher)

        splits = open_data(settings, run.job.world)
        description = run.check_data(splits.train, splits.val) | {"pool": None}
        if teacher:
            description |= check_teacher(teacher, run.resumed)
        is_8_bit = run.inspect(splits.train, splits.val)
        run.check_model(method, spec, settings.method)
        if settings.eval:
            evaluate_weights(run, method, Monitor.of(run, splits, spec))
            return

        batches = run.training_batches(splits.train, training_view(method, spec, settings), is_8_bit=is_8_bit)
        monitor = Monitor.of(run, splits, spec)
        trainer = run.trainer(method, batches, settings.base_lr * method.lr_factor)
        baseline = monitor.baseline if settings.knn_images else None
        run.fit(trainer, batches, description, monitor.evaluate, baseline, extras=lambda: monitor.extras(trainer))
        if not settings.dry_run:
            monitor.export_if_missing(trainer)
            monitor.summarise()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), pretrain, argv)


if __name__ == "__main__":
    main()
