"""A round of labelling, for tools.pick: from the unlabelled images and the labels so far to the next images."""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from selfsight.data.readers.layouts import for_reader_of, open_blank_rows, open_splits, open_unlabelled
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.leaks import relate
from selfsight.data.splits.pool import Pool
from selfsight.data.views.transforms import Transform
from selfsight.models.encoders.block_features import block_features
from selfsight.models.encoders.build import blank_image
from selfsight.utils.errors import UserError
from selfsight.utils.few_labels.embedding import BlockEncoder, Embedding, Selection
from selfsight.utils.few_labels.picking import pick, pick_next
from selfsight.utils.few_labels.spreading import Spreader
from selfsight.utils.log import log
from selfsight.utils.settings.input_flags import RootFlags
from selfsight.utils.setup.inputs import pixel_format, table_options, whole_view
from selfsight.utils.setup.trained_model import TrainedModel


@dataclass(frozen=True)
class LabelRound:
    images: ImageSet  # to pick from
    labelled: ImageSet | None = None
    scored: tuple[ImageSet, ...] = ()  # the validation and test sets beside those
    skipped: ImageSet | None = None  # rows that someone has left blank

    @classmethod
    def open(cls, root: str, labelled: str | None, flags: RootFlags, task: str) -> "LabelRound":
        table = table_options(flags, "class")
        splits = open_unlabelled(root, table, "--root")
        images, scored = splits.train, tuple(filter(None, (splits.val, splits.test)))
        if scored:
            log.info(f"The {sum(map(len, scored))} images of the validation and test sets in {root} are not picked.")
        if not labelled:
            return cls(images, None, scored)
        # The flags for the columns of paths and of groups are those of --root.
        own = TableOptions(label_column=table.label_column, group_column="none" if table.is_ungrouped else None)
        table = table if os.path.exists(labelled) and os.path.samefile(root, labelled) else own
        if task != "classify":
            return cls(images, open_unlabelled(labelled, table, "--labelled").train, scored)
        splits = open_splits(labelled, table=for_reader_of(labelled, table, "--labelled"))
        if splits.train.labels is None:
            raise UserError(f"--labelled has no classes. {splits.train.why_unlabelled} For masks, give --task segment.")
        skipped = None if os.path.samefile(root, labelled) else open_blank_rows(splits.train, table)
        return cls(images, splits.train, (*scored, *filter(None, (splits.val, splits.test))), skipped)

    @property
    def first_number(self) -> int:
        return 1 + len(self.labelled or ()) + len(self.skipped or ())

    def pick(self, model: TrainedModel, count: int, *, workers: int, seed: int) -> tuple[list[int], np.ndarray]:
        """Items of `images`, and whether each is a fair one to score on."""
        channels = pixel_format(model.settings.images).stored_channels
        labelled = self.labelled or self.images.select(np.empty(0, int))
        items, is_skipped, groups = self._candidates(labelled, channels, workers)
        selections = [(labelled, np.arange(len(labelled)))] * bool(labelled) + [(self.images, items)]
        embedding = self._embed(model, selections, workers)
        known, rows = np.split(np.arange(len(embedding.vectors)), [len(labelled)])
        known, candidates = known[embedding.is_readable[known]], rows[embedding.is_readable[rows] & ~is_skipped]
        self._require_enough(len(candidates), count)

        if not labelled:
            return items[pick(embedding, candidates, count, groups=groups, seed=seed)].tolist(), np.ones(count, bool)
        classifier = None
        if labelled.labels is not None and len(np.unique(labelled.labels[known])) > 1:
            classifier = Spreader(embedding, len(labelled.classes)).fit(known, labelled.labels[known], rows)
        picked, is_fair = pick_next(embedding, candidates, count, known, classifier, groups=groups, seed=seed)
        return items[picked - len(labelled)].tolist(), is_fair

    def _candidates(
        self, labelled: ImageSet, channels: int | None, workers: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The items that are no copies, whether each was skipped, and the groups of the labelled and of those."""
        given = [images for images in (self.skipped, self.labelled, *self.scored) if images]
        *others, own = relate([*given, self.images], channels, workers)
        skipped = others.pop(0) if self.skipped else own.select(np.empty(0, int))
        others = others if self.labelled else [own.select(np.empty(0, int)), *others]
        pool = Pool.of([self.images], labelled, [*others, own])
        if reasons := pool.describe_left_out():
            log.info(reasons)
        self._require_enough(len(pool), 1)
        items = pool.selections[0][1]
        groups = np.concatenate([pool.labelled_families, pool.families])
        return items, own.select(items).has_copy_in(skipped), groups

    def _embed(self, model: TrainedModel, selections: list[Selection], workers: int) -> Embedding:
        model.measure_range(self.images)
        embedding = block_encoder(model, whole_view(model.settings.images), workers).embed(selections)
        assert embedding
        return embedding

    def _require_enough(self, candidates: int, count: int) -> None:
        if candidates < count:
            raise UserError(
                f"Only {candidates} of the {len(self.images)} images are readable, different and not yet labelled. "
                "Lower --count, or give more images."
            )


@torch.no_grad()
def block_encoder(model: TrainedModel, view: Transform, workers: int) -> BlockEncoder:
    sample = block_features(model.objective.encoder, blank_image(model.trained.spec).to(model.compute.device))
    widths, batches_of = [part.shape[1] for part in sample], partial(model.batches, view=view, workers=workers)
    return BlockEncoder(model.objective, widths, batches_of, (view, pixel_format(model.settings.images)), model.compute)
