"""Labelled data and its evaluation, for fine-tuning and for probing."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.image_set import ImageSet
from engine_inputs import chosen_pool, encoder_spec, load_trained, open_data
from engine_passes import NOT_FINITE, Passes, percent
from engine_setup import Run
from models.classifiers import Classifier, fine_tuning_recipe
from models.containers import Weights
from models.encoders import EncoderSpec, build_encoder
from models.loading import load_encoder
from models.objective import Batch, Normalise
from utils.checkpoint import BEST
from utils.errors import JobError
from utils.job import Job
from utils.log import by_product, log
from utils.loop import Evaluation, Progress
from utils.own_files import is_own_table
from utils.settings import Source
from utils.spreadsheet import write_csv
from utils.trainer import Trainer


def settle_recipe(run: Run) -> None:
    """Of fine-tuning. The way of pooling waits for `build_classifier`."""
    settings = run.settings
    recipe = fine_tuning_recipe(settings.model)
    recipe.pop("pool", None)
    if not (run.weights or run.resumed or settings.eval):
        log.warning("No --pretrained weights: training from scratch.")
        recipe["layer_decay"] = 1.0  # it protects what the early layers have learnt
    run.apply_recipe(recipe)
    settings.offer(Source.RECIPE, eval_epoch=max(settings.max_epoch // 20, 1))  # each one keeps a checkpoint
    settings.offer(Source.RECIPE, loss="bce" if settings.optimizer == "lamb" else "ce")
    settings.adjust(rep_aug=max(settings.peek("rep_aug"), 1))
    per_rank = settings.batch_size // run.job.world.size
    if (settings.mixup or settings.cutmix) and settings.rep_aug > 1 and per_rank < 3 * settings.rep_aug:
        log.warning(
            f"With {per_rank} images on a rank and --rep_aug {settings.rep_aug}, some are mixed with a copy of "
            f"themselves. Put {3 * settings.rep_aug} or more on a rank, or use --rep_aug 1."
        )


def build_classifier(run: Run, classes: Sequence[str]) -> tuple[Classifier, EncoderSpec]:
    settings, weights = run.settings, run.weights
    pool = chosen_pool(settings, weights, default=fine_tuning_recipe(settings.model).get("pool"), average="avg")
    spec = encoder_spec(settings, pool=run.resumed["pool"] if run.resumed else pool, num_classes=len(classes))
    encoder = build_encoder(spec, settings.drop_path)
    if weights:
        with_head = weights.with_classes(classes, spec.model)
        load_encoder(encoder, spec, with_head or weights, keep_head=with_head is not None).print(weights)
        if not with_head and weights.head_size(spec.model) == len(classes):
            log.info("  Its classifier has the right size, but does not name the data's classes, so it starts fresh.")
    return Classifier(encoder, Normalise(settings.mean, settings.std), loss=settings.loss), spec


@dataclass(frozen=True)
class LabelledData:
    train: ImageSet
    val: ImageSet
    is_8_bit: bool
    description: dict[str, Any]  # for the checkpoint

    @property
    def classes(self) -> list[str]:
        return self.description["classes"]


def open_labelled(run: Run) -> LabelledData:
    settings = run.settings
    splits = open_data(settings, run.job.world)
    train, held_out_of = _require_labels(splits.train), None
    if len(train.classes) < 2:
        raise JobError(f"{settings.root} has only the class {train.classes[0]!r}. Telling classes apart needs two.")
    if splits.val is None:
        held_out_of = train.fingerprint()
        train, val = train.hold_out()
        if not val:
            raise JobError("No class has two images, so none can be held out for validation. Give --val_root.")
        log.info(f"There is no validation set, so a fixed, class-balanced tenth is held out: {len(val)} images.")
    else:
        val = _require_labels(splits.val)
    used = np.count_nonzero(np.bincount(train.labels)) if train.labels is not None else 0
    if train.numbered and len(train.classes) > max(2 * used, used + 10):
        log.warning(
            f"Whole-number labels are class indices, so {used} different labels make a head of {len(train.classes):,} "
            "classes. If they are codes, write them as names, such as c100234."
        )
    train = train.fraction(settings.label_fraction)
    description = run.check_data(train, val, held_out_of)
    settings.offer(Source.DATA, num_classes=len(train.classes))
    description["classes"] += [str(number) for number in range(len(train.classes), settings.num_classes)]
    return LabelledData(train, val, run.inspect(train, val), description)


def _require_labels(images: ImageSet) -> ImageSet:
    if images.labels is None:
        raise JobError(f"Labels are needed. {images.why_unlabelled}")
    return images


@dataclass(frozen=True)
class Scores:
    """Sums over all ranks, for each of H heads."""

    images: Tensor  # (classes,)
    right: Tensor  # (H, classes)
    right_in_five: Tensor  # (H,)
    loss: Tensor  # (H,)

    def metrics(self, head: int) -> dict[str, Any]:
        total = int(self.images.sum())
        metrics = {"acc1": percent(self.right[head].sum(), total)}
        if len(self.images) >= 5:
            metrics["acc5"] = percent(self.right_in_five[head], total)
        return metrics | {"val_loss": float(self.loss[head]) / total, "val_images": total}


@torch.no_grad()
def score(job: Job, model: Any, batches: Iterable[Batch], classes: int, heads: int) -> Scores:
    device = job.compute.device
    images, right = (torch.zeros(*shape, classes, dtype=torch.long, device=device) for shape in ((), (heads,)))
    right_in_five, loss = torch.zeros_like(right[:, 0]).contiguous(), torch.zeros(heads, device=device)
    for batch in batches:
        with job.compute.autocast():
            logits, labels = model.logits(batch), batch["labels"]  # (B, H, classes), (B,)
        targets = labels[:, None].expand(-1, heads)
        hits = logits.topk(min(5, classes)).indices == targets[..., None]  # (B, H, 5)
        images.index_add_(0, labels, torch.ones_like(labels))
        right.index_add_(1, labels, hits[..., 0].T.long())
        right_in_five += hits.sum((0, 2))
        loss += F.cross_entropy(logits.mT, targets, reduction="none").sum(0)
    return Scores(*(job.world.sum_(tensor).cpu() for tensor in (images, right, right_in_five, loss)))


@dataclass
class Validation:
    job: Job
    val: ImageSet
    classes: Sequence[str]
    batches: Callable[[], Iterable[Batch]]  # this rank's shard
    rates: Sequence[float] = ()  # the learning rates of a probe's heads

    def __call__(self, trainer: Trainer, progress: Progress) -> Evaluation:
        return self.of(trainer.weights_to_evaluate())

    def of(self, models: Iterable[tuple[str, Any]]) -> Evaluation:
        """The winner is the best head of the best of the models."""
        metrics: dict[str, Any] = {}
        results = []
        for name, model in models:
            scores = score(self.job, model, self.batches(), len(self.classes), max(len(self.rates), 1))
            head = int(scores.right.sum(1).argmax())
            found = scores.metrics(head) | self._compare_learning_rates(scores, head)
            if not math.isfinite(found["val_loss"]):
                raise JobError(NOT_FINITE)
            self._print(found, "EMA " if name == "ema" else "")
            metrics |= {f"ema_{key}" if name == "ema" else key: value for key, value in found.items()}
            results.append(({"acc1": found["acc1"], "weights": name, "head": head} | self._measured_on(found), scores))
        metrics.pop("ema_val_images", None)
        winner, scores = max(results, key=lambda result: result[0]["acc1"])
        if self.job.world.is_main:
            counts = zip(self.classes, scores.images.tolist(), scores.right[winner["head"]].tolist(), strict=True)
            rows = [(name, total, right, round(percent(right, total), 3)) for name, total, right in counts if total]
            with by_product("per_class.csv"):
                path = self.job.folder.place_for("per_class.csv", is_own_table)
                write_csv(path, ("class", "images", "correct", "acc1"), rows)
        return Evaluation(metrics, winner)

    def _measured_on(self, found: dict[str, Any]) -> dict[str, Any]:
        sizes = self.job.world.from_main(self.val.sample_sizes() if self.job.world.is_main else None)
        return {"val_fingerprint": self.val.fingerprint(), "val_sizes": sizes, "val_images": found["val_images"]}

    def _compare_learning_rates(self, scores: Scores, best: int) -> dict[str, Any]:
        if len(self.rates) < 2:
            return {}
        results = [scores.metrics(head) for head in range(len(self.rates))]
        log.info("      lr    Acc@1     loss")
        for head, (lr, result) in enumerate(zip(self.rates, results, strict=True)):
            note = "  best, picked on the validation set" if head == best else ""
            log.info(f"{lr:8g} {result['acc1']:8.3f} {result['val_loss']:8.3f}{note}")
        by_lr = {f"{lr:g}": result["acc1"] for lr, result in zip(self.rates, results, strict=True)}
        return {"best_lr": self.rates[best], "acc1_by_lr": by_lr}

    def _print(self, found: dict[str, Any], label: str) -> None:
        five = f" Acc@5 {found['acc5']:.3f}" if "acc5" in found else ""
        missing = len(self.val) - found["val_images"]
        log.info(
            f" * {label}Acc@1 {found['acc1']:.3f}{five} loss {found['val_loss']:.4f} on {found['val_images']} images"
            + (f", without {missing} unreadable" if missing else "")
        )


def report_best(run: Run, progress: Progress) -> None:
    if best := progress.best:
        weights = "EMA" if best["weights"] == "ema" else "online"
        path = run.job.folder.path / BEST
        log.info(f"Best Acc@1 {best['acc1']:.3f}, at epoch {best['epoch']} with the {weights} weights: {path}")


def evaluate_only(run: Run) -> None:
    """--eval: the classifier that the weights hold, on the validation set."""
    settings, job, weights = run.settings, run.job, run.weights
    if weights is None:
        raise JobError("--eval needs weights. Give --pretrained, or --resume with a checkpoint.")
    classes = weights.head_size(settings.model)
    if not classes:
        raise JobError(
            f"{weights.source} has no classifier to evaluate. Train one, or use main_lincls.py --eval --knn."
        )
    if settings.num_classes not in (None, classes):
        raise JobError(f"--num_classes {settings.num_classes} does not match the head's {classes}. Leave it out.")

    splits = open_data(settings, job.world, weights.classes or ())
    val = _require_labels(splits.val or splits.train)
    if splits.val is None and weights.held_out_of == val.fingerprint():
        val = val.hold_out()[1]
        log.info("These weights were trained on the same data, so only the tenth that was held out is evaluated.")
    val = _in_classes_of_head(val, weights, classes)
    run.inspect(val)
    trained = load_trained(settings, weights, pool=chosen_pool(settings, weights, default=None, average="avg"))
    model = Classifier(trained.encoder, Normalise(settings.mean, settings.std)).eval()
    height, width = settings.img_size
    log.info(f"Data: {settings.root or settings.dataset}, {len(val)} images to evaluate at {height} × {width}")
    run.claim_folder()
    passes = Passes.of(settings, job)
    validation = Validation(job, val, val.classes, lambda: passes.over(val, "evaluation"))
    run.record_evaluation(validation.of([("model", model.to(job.compute.device))]).metrics)


def _in_classes_of_head(images: ImageSet, weights: Weights, classes: int) -> ImageSet:
    if len(images.classes) > classes:
        raise JobError(f"The data has {len(images.classes)} classes, and the classifier {classes}. Fine-tune it first.")
    numbers, names = [str(number) for number in range(classes)], weights.classes
    if names and set(images.classes) <= set(names):
        return images.in_classes(names, "the classifier")
    if images.numbered or set(images.classes) <= set(numbers):  # folders 0 to 11 are indices too
        if not (images.numbered or weights.is_own):
            log.info("The classes are named by numbers, which are taken for the classifier's indices.")
        if images.numbered or not (weights.is_own and names):
            return replace(images.in_classes(numbers, "the classifier"), classes=tuple(names or numbers))
    # Others' names may be descriptions, as ImageNet's are, of what the folders name by a code.
    if names not in (None, numbers) and (weights.is_own or set(images.classes) & set(names or ())):
        return images.in_classes(names or numbers, "the classifier")
    if len(images.classes) < classes:
        raise JobError(
            f"The classifier names none of the data's {len(images.classes)} classes among its {classes}, so they "
            "cannot be matched. Give a list file with class indices."
        )
    log.warning(
        f"The classifier does not name the data's classes, so it is taken to have them in sorted order: "
        f"{', '.join(images.classes[:3])} and so on. For another order, give a list file with class indices."
    )
    return replace(images, numbered=False)
