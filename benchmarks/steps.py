"""Whole optimiser steps, at each method's own image size: forward, backward and update."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from selfsight.benchmarks import references
from selfsight.benchmarks.loaders import as_class_folders, training_batches
from selfsight.benchmarks.measure import MEAN, STD, Bench, Result, Work
from selfsight.data.views import VIEWS
from selfsight.data.views.transforms import RandomView, Transform
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.methods import METHODS
from selfsight.models.methods.teachers import FrozenTeacher, TeacherOptions
from selfsight.models.objective import Method, Normalise
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.mixup import Mixer
from selfsight.models.tasks.supervised import Classifier
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.distributed import World
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.runs.progress import Progress
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.training.flops import count_flops
from selfsight.utils.training.job import Job
from selfsight.utils.training.loop import Evaluation, Loop, LoopOptions
from selfsight.utils.training.supply import StepSupply
from selfsight.utils.training.trainer import Trainer, TrainerOptions


@dataclass(frozen=True)
class Contest:
    method: str
    model: str
    make_reference: Callable[[Any], nn.Module] | None = None  # given our module
    chosen: dict[str, Any] = field(default_factory=dict)
    batch_divisor: int = 1  # for a method that needs that many times the usual memory for an image

    def fitted(self, bench: Bench) -> Bench:
        return replace(bench, batch_size=max(bench.batch_size // self.batch_divisor, 1))

    @property
    def spec(self) -> EncoderSpec:
        side = METHODS[self.method].default_img_size
        return EncoderSpec(self.model, (side, side), model_args=METHODS[self.method].model_args)

    @property
    def recipe(self) -> dict[str, Any]:
        return METHODS[self.method].recipe(self.spec, self.chosen) | self.chosen

    def build(self) -> Method:
        kind, spec = METHODS[self.method], self.spec
        options = kind.options_for(spec, self.chosen)
        method = kind.create(build_encoder(spec), spec, Normalise(MEAN, STD), options, *self.teachers())
        if "train_blocks" in self.chosen:
            method.train_partly(self.chosen["train_blocks"])
        return method

    def teachers(self) -> list[FrozenTeacher]:
        """One, if the method takes one. Its weights are random, which take as long as trained ones."""
        if not issubclass(METHODS[self.method].Options, TeacherOptions):
            return []
        spec = EncoderSpec("vit_small_patch14_dinov2")
        return [FrozenTeacher(build_encoder(spec), spec, Normalise(MEAN, STD))]

    def view(self, method: Method) -> Transform:
        options = {"size": self.spec.img_size, "crop_min": self.recipe["crop_min"]} | method.view_options()
        return VIEWS[method.views](**options)

    def trainer(self, bench: Bench, method: Method, *, compiled: bool = False, steps: int = 10**6) -> Trainer:
        options = TrainerOptions(max_grad_norm=self.recipe.get("max_grad_norm", 0), compile=compiled)
        schedule = Schedule(1e-4, steps, 1, weight_decay=0.01)
        return Trainer(method, schedule, OptimizerOptions(self.recipe["optimizer"]), options, World(), bench.compute)

    def reference_step(self, bench: Bench, method: Method, *, compiled: bool = False) -> Callable[..., None]:
        assert self.make_reference
        return references.plain_step(
            self.make_reference(method), bench.compute, lamb=self.recipe["optimizer"] == "lamb", compiled=compiled
        )

    def reference_step_if_installed(
        self, bench: Bench, method: Method, *, compiled: bool = False
    ) -> Callable[..., None] | None:
        if self.make_reference is None:
            return None
        try:
            return self.reference_step(bench, method, compiled=compiled)
        except ImportError as error:
            print(f"The reference needs {error.name or error}, so selfsight is measured alone.")
            return None


CONTESTS = {
    "mae": Contest("mae", "vit_b", lambda _: references.TransformersMAE(), {"norm_pix_loss": True}),
    "mae_cross": Contest(
        "mae", "vit_b", lambda _: references.TransformersMAE(), {"norm_pix_loss": True, "decoder": "cross"}
    ),
    "simmim": Contest("simmim", "vit_b", lambda _: references.TransformersSimMIM()),
    "spark": Contest("spark", "convnext_small", references.DenseSparK),
    "moco": Contest("moco", "moco_vit_small", lambda _: references.LightlyMoCo()),
    "fastmim": Contest("fastmim", "vit_b", lambda _: references.TransformersMAE()),
    "dinov2": Contest("dinov2", "vit_s", lambda _: references.LightlyDINOv2(), {"drop_path": 0.0}),
    "dinov2_drop_path": Contest("dinov2", "vit_s", lambda _: references.LightlyDINOv2(0.3), {"drop_path": 0.3}),
    "distill": Contest("distill", "resnet18", references.PlainDistillation),
    "data2vec": Contest("data2vec", "data2vec_vit_b", batch_divisor=8),
    "lejepa": Contest("lejepa", "vit_s"),
    "infonce": Contest("infonce", "vit_small_patch14_dinov2", chosen={"train_blocks": 2}),
}


def one_batch(bench: Bench, view: Transform) -> Batch:
    root = as_class_folders(bench, bench.batch_size)
    with training_batches(root, view, bench.batch_size, bench.compute.device).open(range(1)) as stream:
        return next(stream)


def repeats(bench: Bench) -> int:
    """Several steps in a row let both sides queue ahead on a GPU, as they do in training."""
    return 5 if bench.compute.device.type == "cuda" else 1


def repeated(bench: Bench, work: Work) -> Work:
    return lambda: [work() for _ in range(repeats(bench))]


def compare_steps(bench: Bench, name: str, *, compiled: bool = False, reference_compiled: bool = False) -> Result:
    contest = CONTESTS[name]
    bench, method = contest.fitted(bench), contest.build()
    reference_step = contest.reference_step_if_installed(bench, method, compiled=reference_compiled)
    trainer = contest.trainer(bench, method, compiled=compiled)
    batch = one_batch(bench, contest.view(method))
    # Every reference works at 224 pixels.
    inputs = [F.interpolate(method.normalise(batch[key]), 224) for key in ("images", "second_images") if key in batch]
    if "local_images" in batch:
        inputs += method.normalise(batch["local_images"]).split(batch["local_images"].shape[3], dim=2)
    sides: dict[str, Work] = {"ours": lambda: trainer.step([dict(batch)], 1)}
    if reference_step:
        sides["reference"] = partial(reference_step, *inputs)

    ours, count = repeated(bench, sides["ours"]), repeats(bench) * bench.batch_size
    if reference_step:
        result = bench.compare(ours, repeated(bench, sides["reference"]), count)
    else:
        result = {"ours": bench.alone(ours, count)}
    rate = bench.matrix_rate()
    for side, work in sides.items():
        is_compiled = compiled if side == "ours" else reference_compiled
        result[f"{side}_memory_mb"] = bench.peak_memory(work) / 2**20
        if not is_compiled:  # the counter cannot see into compiled code
            result[f"{side}_gflop_per_image"] = count_flops(work) / bench.batch_size / 1e9
            result[f"{side}_fraction_of_matrix_rate"] = result[side] * result[f"{side}_gflop_per_image"] * 1e9 / rate
    return result | {"matrix_gflop_per_s": rate / 1e9}


def frozen_trunk(bench: Bench, model: str = "vit_small_patch14_dinov2", train_blocks: int = 2) -> Result:
    """Fine-tuning's step for the last blocks, against plain timm's. Also from the trunk's cached outputs."""
    encoder, names = build_encoder(EncoderSpec(model, num_classes=10)), [str(number) for number in range(10)]
    reference_step = references.plain_step(references.PlainPartialTuning(encoder, train_blocks), bench.compute)
    classifier = Classifier(encoder, Normalise(MEAN, STD), Classify(names))
    classifier.mixer = Mixer(len(names), mixup=0, cutmix=0, smoothing=0.1)
    classifier.train_partly(train_blocks)
    schedule = Schedule(1e-4, 10**6, 1, weight_decay=0.01)
    trainer = Trainer(classifier, schedule, OptimizerOptions("adamw"), TrainerOptions(), World(), bench.compute)

    images = one_batch(bench, RandomView(size=(224, 224)))["images"]
    targets = torch.randint(len(names), (len(images),), device=images.device)
    with torch.no_grad(), bench.compute.autocast():
        cached = classifier.trunk_entries({"images": images}, ["images"])

    def ours(batch: Batch) -> Work:
        return repeated(bench, lambda: trainer.step([batch | {"targets": targets}], 1))

    reference = repeated(bench, partial(reference_step, classifier.normalise(images), targets))
    count = repeats(bench) * len(images)
    result = bench.compare(ours({"images": images}), reference, count)
    return result | {"ours_from_cache": bench.alone(ours(cached), count)}


def loop_overhead(bench: Bench, steps: int = 12) -> Result:
    """What a vit_t step costs in the real loop, besides its batch, forward, backward and the optimiser's update."""
    contest = Contest("mae", "vit_t")
    method = contest.build()
    trainer, batch = contest.trainer(bench, method, steps=steps), one_batch(bench, contest.view(method))
    trainer.step([batch], 0)
    inside = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            results = []
            inside[0] += bench.seconds(lambda: results.append(function(*args)))
            return results[0]

        return call

    job = Job(
        World(), bench.compute, RunFolder(bench.scratch, writes=False), StopRequest(stop_file=f"{bench.scratch}/stop")
    )
    batches = mock.Mock(steps_per_epoch=steps, unreadable={})
    loop = Loop(
        job,
        trainer,
        batches,
        LoopOptions(bench.batch_size, 1, 2, 20),
        Progress(),
        mock.Mock(),
        mock.Mock(),
        lambda *_: Evaluation({}),
    )
    with (
        mock.patch.object(trainer, "_backward", timed(trainer._backward)),
        mock.patch.object(trainer.optimizer, "step", timed(trainer.optimizer.step)),
    ):
        began = time.perf_counter()
        loop._train_epoch(StepSupply(iter([batch] * steps), job.stop, per_step=1, steps=steps, reserve=1))
        total = time.perf_counter() - began
    return {
        "step_ms": 1e3 * total / steps,
        "own_ms": 1e3 * (total - inside[0]) / steps,
        "own_fraction": 1 - inside[0] / total,
    }


def profile_step(bench: Bench, name: str) -> Result:
    """Fractions of our step's time, by the kind of kernel."""
    contest = CONTESTS[name]
    bench, method = contest.fitted(bench), contest.build()
    trainer, batch = contest.trainer(bench, method), one_batch(bench, contest.view(method))
    trainer.step([dict(batch)], 1)
    with torch.profiler.profile() as profile:
        trainer.step([dict(batch)], 1)
    kinds = {
        "products": ("mm", "addmm", "bmm"),
        "convolutions": ("convolution",),
        "attention": ("attention",),
        "optimiser": ("_fused_", "_foreach_"),
    }
    times = dict.fromkeys([*kinds, "other"], 0.0)
    for event in profile.key_averages():
        key = event.key.removeprefix("aten::")
        matches = (
            kind
            for kind, words in kinds.items()
            if any(key == word or (len(word) > 5 and word in key) for word in words)
        )
        times[next(matches, "other")] += event.self_cpu_time_total
    return {kind: value / sum(times.values()) for kind, value in times.items()}
