"""Fine-tune an encoder on labelled images, or evaluate a classifier."""

from collections.abc import Sequence

from utils import cli, flags
from utils.launch import run_script
from utils.preemption import StopRequest
from utils.settings import Settings


def build_parser() -> cli.Parser:
    example = "torchrun --nproc_per_node=8 main_finetune.py --root IMAGES --pretrained RUN/encoder"
    parser = cli.Parser(__doc__, example, script="finetune")
    flags.add_training(parser)
    flags.add_labels(parser)
    add = parser.group("fine-tuning (defaults are for vit_b, resnet50 and convnext_small)").add
    add(
        "--layer_decay",
        "--lr_scale",
        type=cli.positive_fraction,
        metavar="X",
        help="each layer's learning rate, as a fraction of the next one's; 1 without --pretrained",
    )
    add("--mixup", type=cli.amount, metavar="ALPHA", help="blend pairs of images; 0 for off")
    add("--cutmix", type=cli.amount, default=1.0, metavar="ALPHA", help="paste a box from another image; 0 for off")
    add("--smoothing", type=cli.below_one, default=0.1, metavar="X", help="label smoothing")
    add("--aa", metavar="POLICY", help="automatic augmentation: rand-m9-mstd0.5-inc1 and the like, trivial, or none")
    add("--reprob", type=cli.fraction, default=0.25, metavar="X", help="chance of random erasing")
    add(
        "--rep_aug",
        type=cli.up_to(1000, least=0),
        fallback=1,
        metavar="N",
        help="augmented copies of an image in a batch",
    )
    add("--loss", choices=["ce", "bce"], help="soft or binary cross-entropy (default: bce with lamb, else ce)")
    return parser


def finetune(settings: Settings, stop: StopRequest) -> None:
    from data.auto_augment import parse_policy
    from data.transforms import AugmentedView
    from engine_finetune import Validation, build_classifier, evaluate_only, open_labelled, report_best, settle_recipe
    from engine_passes import Passes
    from engine_setup import start_run
    from utils.dry_run import Extras
    from utils.lr_decay import lr_scales
    from utils.mixup import Mixer

    with start_run("finetune", settings, stop) as run:
        settle_recipe(run)
        if settings.eval:
            evaluate_only(run)
            return
        policy = parse_policy(settings.aa)

        data = open_labelled(run)
        classifier, spec = build_classifier(run, data.classes)
        run.check_model(classifier, spec, "fine-tuning")

        transform = settings.section(AugmentedView, size=spec.img_size, policy=policy)
        batches = run.training_batches(data.train, transform, is_8_bit=data.is_8_bit)
        scales = lr_scales(classifier.encoder, settings.layer_decay, prefix="encoder.")
        mixer = settings.section(Mixer, num_classes=spec.num_classes)
        trainer = run.trainer(classifier, batches, settings.base_lr, rate_scales=scales, augment=mixer)
        passes = Passes.of(settings, run.job)
        validation = Validation(run.job, data.val, data.classes, lambda: passes.over(data.val, "evaluation"))

        def extras() -> Extras:
            return Extras(passes.estimate_seconds(trainer, data.val), keeps_best=True)

        report_best(run, run.fit(trainer, batches, data.description | {"pool": spec.pool}, validation, extras=extras))


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), finetune, argv)


if __name__ == "__main__":
    main()
