"""Measure a frozen encoder with a linear probe, or with k-NN."""

import argparse
from collections.abc import Sequence

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import UserError
from selfsight.utils.settings import cli, flags
from selfsight.utils.settings.settings import Scope, Settings
from selfsight.utils.setup.launch import run_script

RECIPE = {"batch_size": 1024, "eval_epoch": 1, "print_freq": 10}  # of both protocols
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
    parser = cli.Parser(__doc__, example, MOCO_SPELLINGS, script="lincls")
    parser.add_argument("DIR", nargs="?", default=argparse.SUPPRESS, help="the same as --root")
    flags.add_training(parser, several_rates=True)
    flags.add_labels(parser)
    group = parser.group("probe")
    group.add(
        "--head",
        choices=["linear", "bn_linear", "attentive"],
        default="linear",
        scope=Scope.FIXED,
        help="a linear layer (MoCo v3's protocol), BatchNorm before it (MAE's), or attention over the patches",
    )
    group.switch("--cache_features", help="encode each image once, without augmentation, and train on the features")
    group.switch("--knn", help="report k-NN accuracy before the probe; with --eval, in place of it")
    group.switch(
        "--multiprocessing_distributed",
        scope=Scope.LAUNCH,
        help="start one process per GPU; --world_size and --rank then count nodes, and -j a node's workers",
    )
    return parser


def probe(settings: Settings, stop: StopRequest) -> None:
    from selfsight.engine_finetune import evaluate_only, open_labelled, own_flags, report_best, settle_task
    from selfsight.utils.setup.probe import Probing, build_probe, check_flags, knn_only, map_head
    from selfsight.utils.setup.run import start_run

    with start_run("lincls", settings, stop) as run:
        if not (run.weights or run.resumed or settings.pretrained == "random"):
            raise UserError("A probe needs an encoder. Give --pretrained WEIGHTS, --resume, or --pretrained random.")
        task = settle_task(run)
        run.apply_recipe(
            RECIPE | own_flags(settings, task.probing_recipe(settings.model, settings.peek("head"))),
            accumulate_to=1,
        )
        if settings.eval and not (settings.knn and "knn" in settings.given):  # a checkpoint's --knn does not count
            evaluate_only(run)
            return
        check_flags(settings)

        data = open_labelled(run)
        model, spec = build_probe(run, data)
        run.check_model(model, spec, "probing" if run.weights or run.resumed else "probing random weights")
        if settings.eval:
            knn_only(run, model, data, spec)
            return

        probing = Probing(run, model, data, spec)
        description, baseline = data.describe(spec, map_head(settings)), probing.baseline if settings.knn else None
        progress = run.fit(
            probing.trainer, probing.batches, description, probing.evaluate, baseline, extras=probing.extras
        )
        report_best(run, progress)
        probing.frozen.cache.clear()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), probe, argv)


if __name__ == "__main__":
    main()
