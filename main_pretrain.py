"""Pre-train a vision encoder on unlabelled images, with MAE, SimMIM, SparK, MoCo v3 or FastMIM."""

from collections.abc import Sequence

from utils import cli, flags
from utils.errors import JobError
from utils.launch import run_script
from utils.preemption import StopRequest
from utils.settings import Settings


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "torchrun --nproc_per_node=8 main_pretrain.py --root IMAGES -m vit_b --norm_pix_loss")
    flags.add_training(parser)
    group = parser.group("method (default: the recipe's; a flag of another method is an error)")
    add = group.add
    add(
        "--method",
        type=str.lower,
        help="mae (a ViT's default), spark (a ConvNet's), moco, simmim or fastmim",
    )
    add("--loss_type", choices=["mae", "sim_mae"], help="sim_mae is --method simmim")
    add("--mask_ratio", type=cli.share, metavar="X", help="share of each image that is hidden")
    group.switch("--norm_pix_loss", default=None, help="predict each patch with its mean and deviation removed")
    add("--decoder", choices=["self", "cross"], help="MAE: self-attention, or CrossMAE's cheaper decoder")
    add("--decoder_dim", type=cli.positive_count, metavar="N", help="MAE, SparK, FastMIM: the decoder's width")
    add("--decoder_depth", type=cli.positive_count, metavar="N", help="MAE, FastMIM: the decoder's blocks")
    add("--decoder_heads", type=cli.positive_count, metavar="N", help="MAE, FastMIM: the decoder's heads")
    add("--predict_ratio", type=cli.positive_share, metavar="X", help="MAE: predict only this ratio of the patches")
    group.switch("--zero_init", default=None, help="MAE: start every block as the identity, which learns sooner")
    add("--moco_dim", type=cli.positive_count, metavar="N", help="MoCo: width of queries and keys")
    add("--moco_mlp_dim", type=cli.positive_count, metavar="N", help="MoCo: hidden width of the MLPs")
    add("--moco_m", type=cli.share, metavar="X", help="MoCo: the key encoder's first momentum; it rises to 1")
    add("--moco_t", type=cli.positive, metavar="X", help="MoCo: temperature")
    group = parser.group("monitor")
    group.add("--knn_images", type=cli.count, default=10000, metavar="N", help="size of the k-NN bank; 0 for off")
    group.switch("--show", help="with --eval, also open the pictures in a window")
    return parser


def apply_loss_type(settings: Settings) -> None:
    """--loss_type is another spelling of --method."""
    if settings.loss_type:
        method = {"mae": "mae", "sim_mae": "simmim"}[settings.loss_type]
        if settings.method not in (None, method):
            raise JobError(
                f"--loss_type {settings.loss_type} contradicts --method {settings.method}. Keep one of them."
            )
        settings.replace(method=method, loss_type=None)


def pretrain(settings: Settings, stop: StopRequest) -> None:
    # Imported here, since torch takes seconds: --help is instant, and a signal during the import is caught.
    from data.transforms import RandomView, TwoViews
    from engine_inputs import encoder_spec, open_data
    from engine_passes import Passes
    from engine_pretrain import Monitor, show
    from engine_setup import start_run
    from models.encoders import build_encoder
    from models.export import Preparation
    from models.loading import load_encoder, load_method
    from models.methods import METHOD_FLAGS, default_method, find_method
    from models.objective import Normalise

    apply_loss_type(settings)
    if settings.show and not settings.eval:
        raise JobError("--show opens the pictures of --eval. Add --eval, or leave it out.")
    img_size = find_method(settings.method).default_img_size if settings.method else 224
    with start_run("pretrain", settings, stop, img_size=img_size) as run:
        settings.suggest({"method": (run.weights and run.weights.method) or default_method(settings.model)})
        kind, spec = find_method(settings.method), encoder_spec(settings)
        settings.refuse(METHOD_FLAGS - set(kind.flags), because_of="method")
        continues = run.weights is not None and run.weights.method == settings.method
        if run.weights and continues and settings.decoder in (None, run.weights.method_settings.get("decoder")):
            settings.suggest(run.weights.method_settings)
        run.apply_recipe({"eval_epoch": 20, "print_freq": 20} | kind.recipe(spec, settings.as_dict()))

        encoder = build_encoder(spec, settings.drop_path)
        report = load_encoder(encoder, spec, run.weights) if run.weights else None
        if report is None:
            kind.initialise(encoder, settings.as_dict())
        method = kind.create(encoder, spec, Normalise(settings.mean, settings.std), settings.as_dict())
        if run.weights and report:
            if continues:
                load_method(method, spec, run.weights, report)
            report.print(run.weights)

        splits = open_data(settings, run.job.world)
        description = run.describe_data(splits.train, splits.val) | {"pool": None}
        is_8_bit = run.inspect(splits.train, splits.val)
        run.describe_model(method, spec, settings.method)

        def start_monitor() -> Monitor:
            passes = Passes.of(settings, run.job)
            return Monitor(passes, splits, settings.knn_images, spec, settings.section(Preparation))

        if settings.eval:
            if report is None or (method.mask_cells and (report.fresh or not continues)):
                raise JobError(
                    "--eval needs weights with their decoder. Give --pretrained or --resume a whole checkpoint."
                )
            monitor = start_monitor()
            run.open_folder()
            picture = monitor.draw(method.to(run.job.compute.device).eval(), "eval", 0)
            run.record_evaluation(monitor.measure(method, "of these weights"))
            if settings.show and picture:
                show(picture)
            return

        view = TwoViews if kind.needs_two_views else RandomView
        transform = settings.section(view, size=spec.img_size, mask_cells=method.mask_cells)
        batches = run.training_batches(splits.train, transform, is_8_bit=is_8_bit)
        monitor = start_monitor()
        trainer = run.trainer(method, batches, settings.base_lr * method.rate_factor)
        baseline = monitor.baseline if settings.knn_images else None
        run.fit(trainer, batches, description, monitor.evaluate, baseline, extras=lambda: monitor.extras(trainer))
        if not settings.dry_run:
            monitor.summarise()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), pretrain, argv)


if __name__ == "__main__":
    main()
