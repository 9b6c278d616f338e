"""What probing adds to fine-tuning's evaluation: cached features, k-NN, and proof that the encoder stood still."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from data.feature_file import FeatureFile, Features, RepeatedFeatures
from engine_finetune import LabelledData
from engine_passes import Passes
from models.classifiers import LinearProbe
from models.objective import Batch
from utils.atomic import PARTIAL
from utils.dry_run import Extras
from utils.errors import JobError
from utils.log import log
from utils.loop import MAX_UNREADABLE_SHARE, Evaluation
from utils.trainer import Trainer


@dataclass
class FrozenEncoder:
    probe: LinearProbe
    data: LabelledData
    passes: Passes
    is_dry_run: bool = False

    def __post_init__(self) -> None:
        self.job = self.passes.job
        self._digests = self.probe.encoder_digests()

    def require_unchanged(self) -> None:
        for name, digest in self.probe.encoder_digests().items():
            if digest != self._digests[name]:
                raise JobError(
                    f"The encoder's {name} changed during the probe, so its accuracy is void. Please report this."
                )
        log.info("The encoder is unchanged.")

    @cached_property
    def val_features(self) -> list[Batch]:
        return list(self.passes.encode(self.probe, self.data.val, "encoding"))

    @cached_property
    def train_features(self) -> FeatureFile:
        """Kept in the run folder until the run ends, so that a restart need not encode again."""
        world, passes, train = self.job.world, self.passes, self.data.train
        normalise = self.probe.normalise
        inputs = (
            self._digests,
            train.fingerprint(),
            passes.view,
            passes.pixel_format,
            normalise.mean.tolist(),
            normalise.std.tolist(),
        )
        path = self.job.folder.path / f"features_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.bin"
        if not world.from_main(path.exists()):
            self.remove_files()
            log.info(f"Encoding {len(train)} images once, without augmentation")
            self._encode(FeatureFile(path.with_suffix(PARTIAL), self.probe.width))
            if world.is_main:
                path.with_suffix(PARTIAL).rename(path)
        world.barrier()
        if not all(world.gather(path.exists())):
            raise JobError(f"Not every node sees {path}. Cached features need a run folder on a shared file system.")
        return FeatureFile(path, self.probe.width)

    def features_to_train_on(self) -> Features:
        if not self.is_dry_run:
            return self.train_features
        train = self.data.train
        some = train.select(train.spread(self.passes.batch_size * self.job.world.size))
        encoded = list(self.passes.encode(self.probe.eval(), some, "encoding", replaces_unreadable=True))
        return RepeatedFeatures(*(self.passes.collect(encoded, name) for name in ("features", "labels")))

    def extras(self, trainer: Trainer, *, caches: bool, knn: bool) -> Extras:
        train, val = self.data.train, self.passes.estimate_seconds(trainer, self.data.val)
        if not (caches or knn):
            return Extras(val, keeps_best=True)
        once = val + self.passes.estimate_seconds(trainer, train)
        return Extras(0 if caches else val, once, len(train) * (2 * self.probe.width + 4), keeps_best=True)

    def _encode(self, file: FeatureFile) -> None:
        train, known = self.data.train, len(self.passes.unreadable)
        row = self.job.world.share_of(len(train)).start
        for batch in self.passes.encode(self.probe, train, "encoding", replaces_unreadable=True):
            file.write(row, batch["features"], batch["labels"])
            row += len(batch["labels"])
        if (unreadable := len(self.passes.unreadable) - known) > MAX_UNREADABLE_SHARE * len(train):
            raise JobError(
                f"{unreadable} of {len(train)} training images are unreadable, which is more than "
                f"{MAX_UNREADABLE_SHARE:.0%}. Restore or remove the files named above."
            )
        file.sync()
        self.job.world.barrier()

    def remove_files(self) -> None:
        self.job.world.barrier()
        if self.job.folder.writes:
            for path in self.job.folder.path.glob("features_" + "[0-9a-f]" * 16 + ".*"):
                path.unlink()
        self.job.world.barrier()

    def knn(self) -> Evaluation:
        bank, labels = self.train_features.read()
        accuracy = self.passes.knn_accuracy(self.val_features, bank, labels, len(self.data.classes))
        log.info(f" * k-NN Acc@1 {accuracy:.3f}")
        return Evaluation({"knn_acc1": accuracy})
