"""Measure a frozen encoder with a linear probe, or with k-NN."""

import argparse
import copy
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
    from selfsight.utils.setup.checks import check_model
    from selfsight.utils.setup.start import start_run
    from selfsight.utils.setup.training import fit
    from selfsight.utils.supervised.evaluation import evaluate, write_evaluation
    from selfsight.utils.supervised.final_scores import finish
    from selfsight.utils.supervised.labelled import build_task, describe_model
    from selfsight.utils.supervised.probe import SCRIPT, FrozenEncoder, ProbeScoring, build_probe, check_flags
    from selfsight.utils.supervised.splitting import open_labelled

    with start_run(SCRIPT, sources, stop) as run:
        settings = run.settings
        if settings.run.eval and not settings.knn:
            evaluate(run)
            return
        check_flags(settings)

        data = open_labelled(run, default_folds=10 if settings.cache_features or settings.run.eval else 5)
        task = build_task(run, data.train)
        model, spec = build_probe(run, task)
        check_model(run, model, spec, "probing" if run.weights or run.resumed else "probing random weights")
        frozen = FrozenEncoder(run, model, spec, data)
        if settings.run.eval:
            model.to(run.job.compute.device)
            run.claim_folder()
            evaluation, scores = frozen.knn()
            run.record_evaluation(evaluation.metrics)
            write_evaluation(run, scores)
        else:
            template = None if data.folds is None else copy.deepcopy(model)
            training = frozen.prepare_training(run, model, data)
            description = describe_model(run, task, data.train, spec.pool, task.probing_head(settings.head))
            finish(run, data, fit(run, training, data, ProbeScoring(frozen, template), description), frozen.loader)
        frozen.cache.files.clear()


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), probe, argv)


if __name__ == "__main__":
    main()
