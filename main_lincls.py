"""Measure a frozen encoder with a linear probe, or with k-NN."""

import argparse
from collections.abc import Sequence

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import Scope
from selfsight.utils.settings.script_flags import ProbeSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.launch import run_script
from selfsight.utils.setup.plugins import task_options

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


def build_parser() -> Parser:
    example = "python main_lincls.py IMAGES --pretrained RUN/encoder --cache_features --lr 0.1 1 10"
    parser = Parser(
        __doc__,
        example,
        ProbeSettings,
        name="lincls",
        options=task_options,
        leaves_out=Scope.FINE_TUNING,
        aliases=MOCO_SPELLINGS,
    )
    parser.add_argument("DIR", nargs="?", default=argparse.SUPPRESS, help="the same as --root")
    return parser


def probe(sources: Sources, stop: StopRequest) -> None:
    # Imported here, since torch takes seconds: --help is instant, and a signal during the import is caught.
    from selfsight.engine_finetune import evaluate, report_best
    from selfsight.utils.setup.checks import check_model
    from selfsight.utils.setup.labelled import build_task, describe_model, open_labelled
    from selfsight.utils.setup.probe import SCRIPT, build_probe, check_flags, probe_batches, probe_validation
    from selfsight.utils.setup.start import start_run
    from selfsight.utils.setup.training import build_training, fit

    with start_run(SCRIPT, sources, stop) as run:
        settings = run.settings
        if settings.run.eval and not settings.knn:
            evaluate(run)
            return
        check_flags(settings)

        data = open_labelled(run)
        task = build_task(run, data.train)
        model, spec = build_probe(run, task)
        check_model(run, model, spec, "probing" if run.weights or run.resumed else "probing random weights")
        if settings.run.eval:
            validation = probe_validation(run, model.to(run.job.compute.device), spec, data)
            run.claim_folder()
            run.record_evaluation(validation.knn().metrics)
        else:
            batches, lrs = probe_batches(run, model, spec, data), settings.base_lr
            training = build_training(run, model, batches, lrs[0], lr_scales=model.head_lr_scales(lrs))
            validation = probe_validation(run, model, spec, data)
            description = describe_model(run, task, data.train, spec.pool, task.probing_head(settings.head))
            report_best(run, fit(run, training, data, validation, description))
        validation.cache.clear()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), probe, argv)


if __name__ == "__main__":
    main()
