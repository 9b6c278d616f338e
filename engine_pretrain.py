"""Pre-training, from the command's flags to `fit`."""

import os
import sys
from functools import partial
from pathlib import Path

import cv2

from selfsight.data.sets.image_set import Splits
from selfsight.data.views import VIEWS
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.methods import find_method
from selfsight.models.methods.teachers import FrozenTeacher, TeacherOptions
from selfsight.models.objective import Method, MethodOptions
from selfsight.models.weights.loading import load_encoder, load_method
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.adaptation import AdaptationMonitor
from selfsight.utils.evaluation.monitor import Monitor
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import ENCODERS
from selfsight.utils.settings.script_flags import PretrainSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.batches import evaluation_loader
from selfsight.utils.setup.checks import check_data, check_model
from selfsight.utils.setup.inputs import centre_view, encoder_spec, normalisation, preparation, random_view
from selfsight.utils.setup.partial import freeze_trunk, plan_views
from selfsight.utils.setup.rules.methods import NO_DECODER, before_weights, pretraining_rules
from selfsight.utils.setup.run import Run, Script
from selfsight.utils.setup.start import start_run
from selfsight.utils.setup.teacher import load_teacher, require_same_teacher
from selfsight.utils.setup.training import Description, build_training, fit

SCRIPT = Script("pretrain", PretrainSettings, pretraining_rules, exports=ENCODERS)


def pretrain(sources: Sources, stop: StopRequest) -> None:
    with start_run(SCRIPT, before_weights(sources), stop) as run:
        settings, world = run.settings, run.job.world
        spec, options = encoder_spec(settings), run.sources.resolve(find_method(settings.method).Options)
        if not settings.run.eval and (warning := options.warning(settings.batch.batch_size // world.size)):
            log.warning(warning)
        teacher, digest, inferred = None, None, {}
        if isinstance(options, TeacherOptions) and not settings.run.eval:
            teacher, inferred["teacher_size"] = load_teacher(
                options, settings.images, world, is_resumed=bool(run.resumed)
            )
            require_same_teacher(digest := teacher.digest(), run.resumed)
        method = build_method(run, spec, options, teacher)

        splits = run.opener.open(run.sources)
        data = check_data(run, splits.train, splits.val)
        check_model(run, method, spec, settings.method)
        if settings.run.eval:
            evaluate(run, method, build_monitor(run, splits, spec))
            return

        view = random_view(VIEWS[method.views], settings.images, settings.crops, **method.view_options())
        views = plan_views(run, method, data.train, view)
        batches = views.batches(run, data)
        monitor = build_monitor(run, splits, spec)
        training = build_training(run, method, batches, settings.base_lr * options.lr_factor)
        description = Description(splits.train.classes, teacher=digest, inferred=inferred)
        fit(run, training, data, monitor, description, views.cache)
        if not settings.run.dry_run:
            views.clear_cache()
            monitor.export_if_missing(training.trainer)
            monitor.summarise()


def build_method(
    run: Run[PretrainSettings], spec: EncoderSpec, options: MethodOptions, teacher: FrozenTeacher | None
) -> Method:
    """Weights of the same method bring their decoder or projector too."""
    settings, weights, kind = run.settings, run.weights, find_method(run.settings.method)
    encoder = build_encoder(spec, settings.drop_path)
    report = load_encoder(encoder, spec, weights) if weights else None
    if report is None:
        kind.initialise(encoder, run.sources.values())
    if isinstance(options, TeacherOptions) and teacher is None:  # --eval looks at the student alone
        method = Method(encoder, normalisation(settings.images))
    else:
        method = kind.create(encoder, spec, normalisation(settings.images), options, *([teacher] if teacher else []))
    is_whole = False
    if weights and report:
        if weights.method == settings.method:
            load_method(method, spec, weights, report)
            is_whole = not report.fresh
        report.print(weights)
    if settings.run.eval and (weights is None or (method.mask_cells and not is_whole)):
        raise UserError(NO_DECODER)
    if not settings.run.eval:
        freeze_trunk(run, method)
    return method


def build_monitor(run: Run[PretrainSettings], splits: Splits, spec: EncoderSpec) -> Monitor:
    settings, relate = run.settings, partial(run.opener.relate, run.sources, workers=run.workers)
    is_adapting = find_method(settings.method).adapts and settings.encoder.is_pretrained
    return (AdaptationMonitor if is_adapting else Monitor)(
        evaluation_loader(run, centre_view(settings.images)),
        splits,
        settings.knn_images,
        spec,
        preparation(settings.images),
        settings.method,
        starts_from_weights=settings.encoder.is_pretrained,
        accepts_change=settings.run.accept_changed_data,
        relate=None if run.opener.keeps_protocol(run.sources) else relate,
    )


def evaluate(run: Run[PretrainSettings], method: Method, monitor: Monitor) -> None:
    """--eval: the pictures and the k-NN accuracy, without training."""
    run.claim_folder()
    run.record_evaluation(monitor.measure(method.to(run.job.compute.device).eval(), "of these weights"))
    picture = monitor.draw(method, "eval", 0, 0)
    if run.settings.show and picture:
        show(picture)


def show(path: Path) -> None:
    has_screen = sys.platform != "linux" or "DISPLAY" in os.environ  # without one, OpenCV's Qt aborts the process
    try:
        if has_screen:
            cv2.imshow("selfsight", cv2.imread(str(path)))
            cv2.waitKey(0)
            return
    except cv2.error:
        pass
    log.warning(f"--show needs a screen, and opencv-python rather than its headless build. Open {path} instead.")
