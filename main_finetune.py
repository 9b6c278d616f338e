"""Fine-tune an encoder for classes, labels, numbers, masks or depth, or evaluate the result."""

from collections.abc import Sequence

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.settings import cli, flags, types
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_script


def build_parser() -> cli.Parser:
    example = "torchrun --nproc_per_node=8 main_finetune.py --root IMAGES --pretrained RUN/encoder"
    parser = cli.Parser(__doc__, example, script="finetune")
    flags.add_training(parser)
    flags.add_labels(parser)
    group = parser.group("fine-tuning (defaults are for vit_b, resnet50 and convnext_small)")
    add = group.add
    add(
        "--layer_decay",
        "--lr_scale",
        type=types.positive_fraction,
        metavar="X",
        help="each layer's learning rate, as a fraction of the next one's; 1 without --pretrained",
    )
    add(
        "--encoder_lr",
        type=types.fraction,
        default=1.0,
        metavar="X",
        help="the encoder's learning rate, as a fraction of the head's",
    )
    add(
        "--freeze_encoder",
        type=types.fraction,
        default=0.0,
        metavar="X",
        help="fraction of the run in which only the head learns",
    )
    group.switch(
        "--freeze_norm", default=None, help="keep the BatchNorm statistics of --pretrained, as few images need"
    )
    add("--mixup", type=types.amount, metavar="ALPHA", help="blend pairs of images; 0 for off")
    add("--cutmix", type=types.amount, default=1.0, metavar="ALPHA", help="paste a box from another image; 0 for off")
    add("--smoothing", type=types.below_one, default=0.1, metavar="X", help="label smoothing")
    add("--aa", metavar="POLICY", help="automatic augmentation: rand-m9-mstd0.5-inc1 and the like, trivial, or none")
    add("--reprob", type=types.fraction, default=0.25, metavar="X", help="chance of random erasing")
    add(
        "--rep_aug",
        type=types.up_to(1000, least=0),
        fallback=1,
        metavar="N",
        help="augmented copies of an image in a batch",
    )
    add("--loss", choices=["ce", "bce"], help="soft or binary cross-entropy (default: bce with lamb, else ce)")
    return parser


def finetune(settings: Settings, stop: StopRequest) -> None:
    from selfsight.engine_finetune import (
        build_model,
        evaluate_only,
        lr_factors,
        open_labelled,
        report_best,
        settle_recipe,
        training_view,
    )
    from selfsight.utils.evaluation.features import seconds_to_extract
    from selfsight.utils.evaluation.loader import EvaluationLoader
    from selfsight.utils.evaluation.validation import Validation
    from selfsight.utils.setup.run import start_run
    from selfsight.utils.training.dry_run import EvaluationCost

    with start_run("finetune", settings, stop) as run:
        settle_recipe(run)
        if settings.eval:
            evaluate_only(run)
            return

        data = open_labelled(run)
        model, spec = build_model(run, data)
        run.check_model(model, spec, "fine-tuning")

        batches = run.training_batches(data.train, training_view(settings, data), is_8_bit=data.is_8_bit)
        trainer = run.trainer(model, batches, settings.base_lr, lr_scales=lr_factors(model, settings))
        passes = EvaluationLoader.of(settings, run.job, data.task)
        validation = Validation(
            run.job, data.val, lambda: passes.batches(data.val, "evaluation"), settings.metric, spec.img_size
        )

        def extras() -> EvaluationCost:
            return EvaluationCost(seconds_to_extract(trainer.weights_to_evaluate(), data.val, passes), keeps_best=True)

        description = data.describe(spec, data.task.fine_tuning_head)
        report_best(run, run.fit(trainer, batches, description, validation, extras=extras))


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), finetune, argv)


if __name__ == "__main__":
    main()
