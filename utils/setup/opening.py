"""Opens a run's data. A rule may need its size before the settings are resolved, so it is opened only once."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from selfsight.data.readers.builtin import BUILT_IN, open_built_in
from selfsight.data.readers.layouts import open_blank_rows, open_splits, open_unlabelled
from selfsight.data.readers.table_options import LabelError
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.targets import ClassLabels
from selfsight.data.splits.leaks import Relations, relate
from selfsight.models.tasks import find_task
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import UserError
from selfsight.utils.settings.input_flags import ViewFlags
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.training_flags import DataFlags
from selfsight.utils.setup.inputs import pixel_format, table_options


@dataclass
class DataOpener:
    world: World
    is_first_edition: bool = False  # The run began before there were test sets, and keeps the splits that it had.
    mask_rule: Mapping[str, Any] | None = None  # of the weights that are resumed or evaluated
    _splits: Splits | None = None
    _unlabelled: tuple[list[ImageSet], list[ImageSet]] | None = None

    def open(self, sources: Sources, known_classes: Collection[str] = ()) -> Splits:
        """With the targets of --task. A script without that takes the images even if their labels are at fault."""
        if self._splits is None:
            self._splits = self.world.in_turn(lambda: self._open(sources, known_classes))
            seen = (self._splits.train.fingerprint(), len(self._splits.val or ()), len(self._splits.test or ()))
            self._require_same_on_ranks(seen, sources["root"])
        return self._splits

    def open_unlabelled(self, sources: Sources) -> tuple[list[ImageSet], list[ImageSet]]:
        """A table's rows without a label, and --unlabelled; and the validation and test sets that the latter has."""
        if self._unlabelled is None:
            train, table = self.open(sources).train, table_options(sources.resolve(DataFlags), "none")
            sets, held = [open_blank_rows(train, table)], []
            if path := sources["unlabelled"]:
                given = self.world.in_turn(lambda: open_unlabelled(path, table, "--unlabelled"))
                self._require_same_on_ranks(given.train.fingerprint(), path)
                sets, held = [*sets, given.train], [given.val, given.test]
            self._unlabelled = list(filter(None, sets)), list(filter(None, held))
        return self._unlabelled

    def _require_same_on_ranks(self, seen: object, path: str) -> None:
        if any(other != seen for other in self.world.gather(seen)):
            raise UserError(
                f"The job's processes see different files in {path}. Wait until it is completely copied to every node."
            )

    def keeps_protocol(self, sources: Sources) -> bool:
        """A published set's splits stay as they are, so that scores on it compare with the published ones."""
        return self.is_first_edition or sources["dataset"] != "custom"

    def relate(self, sources: Sources, sets: list[ImageSet], workers: int) -> list[Relations]:
        """A collective, in which rank 0 looks for copies."""
        channels = pixel_format(sources.resolve(ViewFlags)).stored_channels
        return self.world.from_main(relate(sets, channels, workers) if self.world.is_main else [])

    def _open(self, sources: Sources, known_classes: Collection[str]) -> Splits:
        data, task = sources.resolve(DataFlags), find_task(sources["task"]) if "task" in sources else None
        test_root = sources["test_root"] if task else None
        if data.dataset in BUILT_IN:
            if task and task.kind != ClassLabels.kind:
                raise UserError(
                    f"--dataset {data.dataset} has one class for each image. Give --root for another --task."
                )
            if data.val_root or test_root:
                flag = "--val_root" if data.val_root else "--test_root"
                raise UserError(f"--dataset {data.dataset} has its own validation set. Leave out {flag}.")
            return open_built_in(data.dataset, data.root)
        if not data.root:
            raise UserError(f"--dataset {data.dataset} needs --root: a folder of images, a list file or tar shards.")
        table = table_options(data, task.kind if task else ClassLabels.kind, forgives=None if task else LabelError)
        targets = None
        if task:
            table, targets = replace(table, needs_targets=True), sources.resolve(task.Options).for_reading()
            targets = replace(targets, num_classes=data.num_classes, mask_rule=self.mask_rule)
        return open_splits(
            data.root,
            data.val_root,
            known_classes,
            table,
            targets,
            test_root=test_root,
            first_edition=self.is_first_edition,
        )
