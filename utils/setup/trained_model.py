"""A trained model with the preparation of its images, for the tools and for `selfsight.load`."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsight.data.images.given import GivenImages
from selfsight.data.loading.loader import BatchMaker, single_pass
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.inspection import inspect_images
from selfsight.data.views.transforms import Transform
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.familiarity import is_unfamiliar, summaries_of
from selfsight.models.tasks.task import finite_outputs
from selfsight.models.weights.export import Outputs, Trained
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.device import Compute, choose_compute, require_usable_gpus
from selfsight.utils.cluster.distributed import World
from selfsight.utils.cluster.ranks import RankInfo
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.features import extract_features
from selfsight.utils.evaluation.predictions import Result
from selfsight.utils.log import log, progress_bar
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.tool_flags import ImageToolSettings, InferenceSettings
from selfsight.utils.settings.training_flags import HardwareFlags
from selfsight.utils.setup.inputs import centre_view, pixel_format
from selfsight.utils.setup.rules.value_range import range_for_images
from selfsight.utils.setup.trained import load_for_tool

CPU_BATCH_PIXELS = 8 * 224 * 224  # The activations of a larger batch leave the CPU's cache, which is slower.


class TrainedModel:
    def __init__(self, trained: Trained, settings: InferenceSettings, compute: Compute, sources: Sources) -> None:
        self.trained, self.settings, self.compute = trained, settings, compute
        self.trusts_range = sources.is_given("value_range")
        self.unreadable = 0  # images that were left out
        self.objective = trained.objective().to(compute.device)
        # It takes normalised images, (B, C, H, W). timm's own, unless the head has no place in that.
        self.model: nn.Module = trained.encoder if trained.head is None else Outputs(trained).to(compute.device).eval()
        self.classes: list[str] | None = trained.build_task().names if trained.has_head else None

    def embed(self, images: Any) -> np.ndarray:
        """(N, D) features."""
        return torch.cat([result.values for result in self._run_given(images, embeds=True)]).numpy()

    def predict(self, images: Any) -> Any:
        """(N, classes) probabilities or values; for masks and depth, a list of arrays of the images' own sizes."""
        self.require_head()
        parts = [result.values for result in self._run_given(images, embeds=False)]
        return (
            [part[0].numpy() for part in parts]
            if isinstance(self.objective.task, DenseTask)
            else torch.cat(parts).numpy()
        )

    def unfamiliar(self, images: Any) -> np.ndarray:
        """(N,) true for an image that is unlike the training set, so that its prediction means little."""
        self.require_head()
        if self.trained.familiarity is None:
            raise UserError(
                f"{self.settings.encoder.pretrained} stores no summary of its training images to compare with. Use the "
                "checkpoint_best.pth of a finished run."
            )
        return np.concatenate([result.unfamiliar for result in self._run_given(images, embeds=False)])

    def measure_range(self, images: ImageSet) -> None:
        """As training would, for a tool whose features are compared only with each other."""
        flags = self.settings.images
        if not flags.value_range and flags.decoding == "strict":
            measured = replace(flags, value_range=range_for_images(images, flags, World()))
            self.settings = replace(self.settings, images=measured)

    def require_head(self) -> None:
        source = self.settings.encoder.pretrained
        if not self.trained.has_head:
            raise UserError(
                f"{source} has no classifier. Fine-tune or probe it, or take its features with .embed() in Python, or "
                "with an --output of tools.predict that ends in .npz."
            )
        if not self.trained.pools_as_trained:
            raise UserError(f"The classifier in {source} was trained with another way of pooling. Leave out --pool.")

    def _run_given(self, images: Any, *, embeds: bool) -> list[Result]:
        given = GivenImages(images)
        if not given.images:
            raise UserError("There are no images. Give a path, a Pillow image, an array, or a list of those.")
        if not self.settings.images.value_range:
            given.require_plain_values()
        every = ImageSet(given, np.arange(len(given.images)))
        return list(self.run(every, embeds=embeds, workers=0, skips_unreadable=False))

    def run(self, images: ImageSet, *, embeds: bool, workers: int, skips_unreadable: bool = True) -> Iterator[Result]:
        """Features or predictions, a batch at a time."""
        settings, model = self.settings, self.objective
        view = (
            centre_view(settings.images)
            if embeds
            else model.task.evaluation_view(centre_view(settings.images), settings.images.img_dim)
        )
        batches = self.batches(images, view, workers, skips_unreadable)
        with _in_eval_mode(model):
            if embeds:
                for batch in extract_features(model, batches, self.compute):
                    yield Result(batch["items"].tolist(), finite_outputs(batch["features"]).cpu())
                return
            for batch in batches:
                predicted, summary = self._predict(batch, view.size)
                known = self.trained.familiarity
                yield Result(
                    batch["items"].tolist(), predicted, is_unfamiliar(summary.cpu().numpy(), known) if known else None
                )

    @torch.no_grad()
    def _predict(self, batch: Batch, window: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The predictions, on the CPU, and the images' summaries."""
        model, task = self.objective, self.objective.task
        with self.compute.autocast():
            if isinstance(task, DenseTask):
                with summaries_of(model.encoder) as seen:
                    return task.predict_image(model.logits, batch, window), torch.cat(seen).mean(0, keepdim=True)
            outputs, summary = model.summarised(batch, window)
        return task.predict(finite_outputs(outputs[:, 0])).to("cpu", copy=True), summary

    def batches(
        self, images: ImageSet, view: Transform, workers: int, skips_unreadable: bool = True
    ) -> Iterator[Batch]:
        settings = self.settings
        inspect_images(images, pixel_format(settings.images), trusts_range=self.trusts_range)
        maker = BatchMaker(images, pixel_format(settings.images), view)
        device = next(self.model.parameters()).device  # its owner may have moved it
        size = 1 if view.keeps_shape else settings.batch_size
        if device.type == "cpu":
            size = min(size, max(CPU_BATCH_PIXELS // math.prod(view.size), 1))
        self.objective.to(device)
        with (
            single_pass(maker, range(len(images)), batch_size=size, workers=workers, device=device) as batches,
            progress_bar(len(images), "predicting", shown=skips_unreadable) as bar,
        ):
            for batch, unreadable in batches:
                for name, reason in unreadable.items():
                    if not skips_unreadable:
                        raise UserError(f"{name}: {reason}.")
                    self.unreadable += 1
                    log.warning(f"Unreadable image, left out: {name}: {reason}")
                if batch:
                    yield batch
                    bar.update(len(batch["items"]))


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Its owner may be training it."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def load_on_device(sources: Sources) -> TrainedModel:
    """For a tool with ImageToolSettings."""
    trained, settings = load_for_tool(sources, ImageToolSettings)
    hardware = HardwareFlags(settings.hardware.device, settings.hardware.precision)
    return TrainedModel(trained, settings, choose_compute(hardware, RankInfo()), sources)


def load_model(source: str, device: str | torch.device | None, chosen: Mapping[str, Any]) -> TrainedModel:
    """It leaves torch's global settings and random state as they are."""
    parser = Parser("", "", InferenceSettings)
    words = [f"--pretrained={source}"]
    for name, value in chosen.items():
        if name not in parser.flags or name == "pretrained":
            known = ", ".join(sorted(parser.flags.keys() - {"pretrained"}))
            raise TypeError(f"load() has no keyword {name!r}. It takes device, {known}.")
        if value is not None:
            values = [json.dumps(value)] if isinstance(value, Mapping) else np.ravel(value).tolist()
            words += [f"--{name}", *map(str, values)]
    with torch.random.fork_rng(devices=[]):
        trained, settings = load_for_tool(sources := parser.parse(words), InferenceSettings)
    if device in (None, "auto"):
        require_usable_gpus()
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return TrainedModel(trained, settings, Compute(torch.device(device)), sources)
