"""From settings to a probe, its batches and its validation."""

from functools import partial

from selfsight.data.loading.feature_file import FeatureBatches
from selfsight.data.sets.targets import ClassLabels
from selfsight.data.views.transforms import RandomView
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.tasks import find_task
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.probes import LinearProbe, MapProbe, Probe
from selfsight.models.tasks.task import Task
from selfsight.models.weights.loading import load_encoder
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.feature_cache import FeatureCache
from selfsight.utils.evaluation.probe_validation import ProbeValidation
from selfsight.utils.settings.script_flags import ProbeSettings
from selfsight.utils.setup.batches import build_sampler, evaluation_loader, training_batches
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.inputs import centre_view, encoder_spec, normalisation, pooling, random_view
from selfsight.utils.setup.run import Run, Script
from selfsight.utils.setup.task_rules import probing_rules
from selfsight.utils.training.loop import BatchSource

SCRIPT = Script("lincls", ProbeSettings, probing_rules, subfolder="lincls", keeps_numbered=False)
ProbeRun = Run[ProbeSettings]


def check_flags(settings: ProbeSettings) -> None:
    task = find_task(settings.labels.task)
    if settings.drop_path or settings.hardware.grad_checkpoint:
        raise UserError("--drop_path and --grad_checkpoint do not apply to a frozen encoder. Leave them out.")
    if (task.probing_head(settings.head) or task.kind != ClassLabels.kind) and settings.knn:
        raise UserError("--knn is for classes and pooled features. Leave it out.")
    if settings.update.max_grad_norm and len(settings.base_lr) > 1:
        raise UserError("--max_grad_norm would tie the heads of several learning rates together. Give one --lr.")


def build_probe(run: ProbeRun, task: Task) -> tuple[Probe, EncoderSpec]:
    settings, weights = run.settings, run.weights
    pool = run.resumed.run.pool if run.resumed else pooling(settings.encoder.pool, weights, average="norm_avg")
    spec = encoder_spec(settings, pool=pool)
    encoder, normalise, heads = build_encoder(spec), normalisation(settings.images), len(settings.base_lr)
    if weights:
        load_encoder(encoder, spec, weights, keep_head=False).print(weights)
    if name := task.probing_head(settings.head):
        head = build_head(name, encoder, spec, len(task.names))
        return MapProbe(encoder, normalise, task, heads=heads, head=head), spec
    return LinearProbe(encoder, normalise, task, heads=heads, batch_norm=settings.head == "bn_linear"), spec


def probe_batches(run: ProbeRun, probe: Probe, spec: EncoderSpec, data: CheckedData) -> BatchSource:
    settings = run.settings
    if not settings.cache_features:
        view = random_view(RandomView, settings.images, settings.crops)
        return training_batches(run, data, probe.task.training_view(view, spec.img_dim))
    cache = _feature_cache(run, probe, spec)
    features = partial(cache.sample_of if settings.run.dry_run else cache.file_of, data.train)
    return FeatureBatches(features, build_sampler(run, data.train), device=run.job.compute.device)


def probe_validation(run: ProbeRun, probe: Probe, spec: EncoderSpec, data: CheckedData) -> ProbeValidation:
    assert data.val
    settings = run.settings
    return ProbeValidation(
        evaluation_loader(run, probe.task.evaluation_view(centre_view(settings.images), spec.img_dim)),
        data.val,
        settings.labels.metric,
        settings.base_lr,
        train=data.train,
        cache=_feature_cache(run, probe, spec),
        caches_features=settings.cache_features,
        reports_knn=settings.knn,
    )


def _feature_cache(run: ProbeRun, probe: Probe, spec: EncoderSpec) -> FeatureCache:
    view, is_guest = probe.task.cached_view(centre_view(run.settings.images), spec.img_dim), run.settings.run.eval
    made_with = (spec, type(probe).__name__, probe.task.options.for_reading(), is_guest)
    return FeatureCache(probe, evaluation_loader(run, view), made_with, is_guest)
