"""Fine-tune an encoder on labelled images, or evaluate a classifier."""

from collections.abc import Sequence

from utils import cli, flags
from utils.launch import run_script
from utils.log import log
from utils.preemption import StopRequest
from utils.settings import Settings


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "torchrun --nproc_per_node=8 main_finetune.py --root IMAGES --pretrained RUN/encoder")
    flags.add_training(parser)
    flags.add_labels(parser)
    add = parser.group("fine-tuning (default: the recipe of the model's family)").add
    add("--layer_decay", "--lr_scale", type=cli.positive_share, metavar="X", help="rate factor from level to level")
    add("--mixup", type=cli.amount, metavar="ALPHA", help="0 for off")
    add("--cutmix", type=cli.amount, default=1.0, metavar="ALPHA", help="0 for off")
    add("--smoothing", type=cli.below_one, default=0.1, metavar="X", help="label smoothing")
    add("--aa", metavar="POLICY", help="rand-m9-mstd0.5-inc1 and the like, trivial, or none")
    add("--reprob", type=cli.share, default=0.25, metavar="X", help="chance of random erasing")
    add("--rep_aug", type=cli.count, metavar="N", help="augmented copies of an image in a batch; 0 or 1 for off")
    add("--loss", choices=["ce", "bce"], help="soft cross-entropy, or binary (default with lamb)")
    return parser


def finetune(settings: Settings, stop: StopRequest) -> None:
    from data.auto_augment import parse_policy
    from data.transforms import AugmentedView
    from engine_finetune import Validation, evaluate_only, open_labelled, report_best
    from engine_inputs import chosen_pool, encoder_spec
    from engine_passes import Passes
    from engine_setup import start_run
    from models.classifiers import Classifier, fine_tuning_recipe
    from models.encoders import build_encoder
    from models.loading import load_encoder
    from models.objective import Normalise
    from utils.dry_run import Extras
    from utils.lr_decay import rate_scales
    from utils.mixup import Mixer

    with start_run("finetune", settings, stop) as run:
        recipe = fine_tuning_recipe(settings.model)
        default_pool = recipe.pop("pool", None)
        if not (run.weights or run.resumed or settings.eval):
            log.warning("No --pretrained weights: training from scratch.")
            recipe["layer_decay"] = 1.0  # it protects what the early layers have learnt
        run.apply_recipe({"print_freq": 20, "crop_min": 0.08, "rep_aug": 1} | recipe)
        if settings.eval:
            return evaluate_only(run)
        settings.suggest({"eval_epoch": max(settings.max_epoch // 20, 1)})  # each one keeps a checkpoint
        settings.suggest({"loss": "bce" if settings.optimizer == "lamb" else "ce"})
        settings.replace(rep_aug=max(settings.rep_aug, 1))
        policy = parse_policy(settings.aa)

        data = open_labelled(run)
        pool = chosen_pool(settings, run.weights, default=default_pool, average="avg")
        spec = encoder_spec(settings, pool=run.resumed["pool"] if run.resumed else pool, num_classes=len(data.classes))
        encoder = build_encoder(spec, settings.drop_path)
        if run.weights:
            fits = run.weights.head_size(spec.model) == spec.num_classes and run.weights.classes in (None, data.classes)
            load_encoder(encoder, spec, run.weights, keep_head=fits).print(run.weights)
        classifier = Classifier(encoder, Normalise(settings.mean, settings.std), loss=settings.loss)
        run.describe_model(classifier, spec, "fine-tuning")

        transform = settings.section(AugmentedView, size=spec.img_size, policy=policy)
        batches = run.training_batches(data.train, transform, is_8_bit=data.is_8_bit)
        scales = {f"encoder.{name}": scale for name, scale in rate_scales(encoder, settings.layer_decay).items()}
        mixer = Mixer(spec.num_classes, mixup=settings.mixup, cutmix=settings.cutmix, smoothing=settings.smoothing)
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
