"""The --sheet of tools.check_data: some images as a model will see them."""

import numpy as np

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.loader import BatchMaker
from selfsight.data.loading.sampler import Request
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.auto_augment import parse_policy
from selfsight.data.views.transforms import AugmentedView, JitteredView, RandomView, Transform
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch
from selfsight.utils.evaluation.pictures import lay_out, note_on_channels
from selfsight.utils.evaluation.report import as_rgb, captioned, preview_row
from selfsight.utils.settings.input_flags import CropFlags, ViewFlags
from selfsight.utils.settings.script_flags import FinetuneSettings
from selfsight.utils.setup.inputs import centre_view, random_view, whole_view

ROWS = 8


def draw_sheet(
    images: ImageSet, pixel_format: PixelFormat, task: Task, flags: ViewFlags, crops: CropFlags
) -> np.ndarray:
    """A row for each image: what the recipes' views make of it; or a window, with its target over and beside it."""

    def load(view: Transform, seed: int = 0) -> Batch:
        return BatchMaker(images, pixel_format, view, seed)[Request(images.spread(ROWS), 0, 0)].batch

    channels, plain = pixel_format.channels, random_view(RandomView, flags, crops)
    if isinstance(task, DenseTask):
        batch = load(task.training_view(plain, channels))
        pairs = zip(batch["images"].permute(0, 2, 3, 1).numpy(), batch["targets"].numpy(), strict=True)
        coloured = ((image, task.colours(target, target)) for image, target in pairs)
        rows = [preview_row(image, as_rgb(image) // 2 + colours // 2, colours) for image, colours in coloured]
        return captioned(np.vstack(rows), ("image", "image and target", "target"), task)

    of_pretraining = RandomView(size=flags.size, vflip=plain.vflip, rot90=plain.rot90)
    recipe = task.fine_tuning_recipe("vit_b")
    policy, reprob = parse_policy(recipe["aa"]), recipe.get("reprob", FinetuneSettings.reprob)
    views = {
        "whole, squashed": whole_view(flags),
        "evaluation": centre_view(flags),
        "masked methods": of_pretraining,
        "MoCo, DINOv2": JitteredView.like(of_pretraining),
        "fine-tuning": AugmentedView.like(
            plain, policy=policy, reprob=reprob, mean=[0.5] * channels, std=[0.25] * channels
        ),
    }
    columns = {}
    for seed, (title, view) in enumerate(views.items()):
        pixels = load(view, seed)["images"]
        columns[title] = pixels if pixels.is_floating_point() else pixels / 255
    return lay_out(columns, note_on_channels(channels))
