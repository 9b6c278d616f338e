"""Measure a frozen encoder with a linear probe, or with k-NN."""

import argparse
from collections.abc import Iterable, Sequence
from functools import partial

from utils import cli, flags
from utils.errors import JobError
from utils.launch import run_script
from utils.preemption import StopRequest
from utils.settings import Settings

MOCO_SPELLINGS = {
    "model": ["-a", "--arch"],
    "num_workers": ["-j", "--workers"],
    "max_epoch": ["--epochs"],
    "batch_size": ["-b"],
    "base_lr": ["--lr", "--learning_rate"],
    "weight_decay": ["--wd"],
    "print_freq": ["-p"],
    "eval": ["-e", "--evaluate"],
}


def build_parser() -> cli.Parser:
    example = "python main_lincls.py IMAGES --pretrained RUN/encoder --cache_features --lr 0.1 1 10"
    parser = cli.Parser(__doc__, example, MOCO_SPELLINGS)
    parser.add_argument("DIR", nargs="?", default=argparse.SUPPRESS, help="the same as --root")
    flags.add_training(parser, several_rates=True)
    flags.add_labels(parser)
    group = parser.group("probe")
    group.add("--head", choices=["linear", "bn_linear"], default="linear", help="MoCo v3's protocol, or MAE's")
    group.switch("--cache_features", help="encode each image once, without augmentation, and train on the features")
    group.switch("--knn", help="report k-NN accuracy before the probe; with --eval, in place of it")
    group.switch(
        "--multiprocessing_distributed", help="start one process per GPU; --world_size and --rank then count nodes"
    )
    return parser


def probe(settings: Settings, stop: StopRequest) -> None:
    from data.feature_file import FeatureBatches
    from data.transforms import RandomView
    from engine_finetune import Validation, evaluate_only, open_labelled, report_best
    from engine_inputs import chosen_pool, encoder_spec
    from engine_lincls import FrozenEncoder
    from engine_passes import Passes
    from engine_setup import start_run
    from models.classifiers import LinearProbe, probing_recipe
    from models.encoders import build_encoder
    from models.loading import load_encoder
    from models.objective import Batch, Normalise
    from utils.loop import BatchSource, Evaluation, Progress
    from utils.trainer import Trainer

    with start_run("lincls", settings, stop) as run:
        if not (run.weights or run.resumed or settings.pretrained == "random"):
            raise JobError("A probe needs an encoder. Give --pretrained WEIGHTS, --resume, or --pretrained random.")
        recipe = {"eval_epoch": 1, "print_freq": 10, "crop_min": 0.08} | probing_recipe(settings.model, settings.head)
        run.apply_recipe(recipe, batch_size=1024, accumulate_to=1)
        if settings.eval and not (settings.knn and "knn" in settings.given):  # a checkpoint's --knn does not count
            return evaluate_only(run)
        rates, job = settings.base_lr, run.job
        if settings.drop_path or settings.grad_checkpoint:
            raise JobError("--drop_path and --grad_checkpoint do not apply to a frozen encoder. Leave them out.")
        if settings.max_grad_norm and len(rates) > 1:
            raise JobError("--max_grad_norm would tie the heads of several rates together. Give one --lr.")

        data = open_labelled(run)
        pool = chosen_pool(settings, run.weights, default=None, average="norm_avg")
        spec = encoder_spec(settings, pool=run.resumed["pool"] if run.resumed else pool)
        encoder = build_encoder(spec)
        if run.weights:
            load_encoder(encoder, spec, run.weights, keep_head=False).print(run.weights)
        normalise, has_norm = Normalise(settings.mean, settings.std), settings.head == "bn_linear"
        model = LinearProbe(encoder, normalise, classes=len(data.classes), heads=len(rates), batch_norm=has_norm)
        run.describe_model(model, spec, "probing" if run.weights or run.resumed else "probing random weights")
        passes = Passes.of(settings, job)

        if settings.eval:
            frozen = FrozenEncoder(model.to(job.compute.device), data, passes)
            run.open_folder()
            run.record_evaluation(frozen.knn().metrics)
            return frozen.remove_files()

        batches: BatchSource
        if settings.cache_features:
            sampler, device = run.sampler(data.train), job.compute.device
            batches = FeatureBatches(
                lambda: frozen.features_to_train_on(), sampler, epochs=settings.max_epoch, device=device
            )
        else:
            transform = settings.section(RandomView, size=spec.img_size)
            batches = run.training_batches(data.train, transform, is_8_bit=data.is_8_bit)
        trainer = run.trainer(model, batches, rates[0], rate_scales=model.rate_scales(rates))
        passes.workers = settings.num_workers  # shared memory may have lowered it
        frozen = FrozenEncoder(model, data, passes, is_dry_run=settings.dry_run)

        def val_batches() -> Iterable[Batch]:
            return frozen.val_features if settings.cache_features else passes.over(data.val, "evaluation")

        def evaluate(trainer: Trainer, progress: Progress) -> Evaluation:
            if progress.best is None or progress.epoch + 1 == settings.max_epoch:
                frozen.require_unchanged()
            return Validation(job, data.val, data.classes, val_batches, rates)(trainer, progress)

        baseline = (lambda *_: frozen.knn()) if settings.knn else None
        extras = partial(frozen.extras, trainer, caches=settings.cache_features, knn=settings.knn)
        description = data.description | {"pool": spec.pool}
        report_best(run, run.fit(trainer, batches, description, evaluate, baseline, extras=extras))
        frozen.remove_files()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), probe, argv)


if __name__ == "__main__":
    main()
