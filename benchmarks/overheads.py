"""What single parts cost beside a step: a save, Muon, and the last block's unused tokens."""

import statistics
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from selfsight import main_pretrain
from selfsight.benchmarks.measure import MEAN, STD, Bench, Result
from selfsight.benchmarks.steps import CONTESTS, one_batch
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.partial_block import select
from selfsight.models.methods.mae import MAE
from selfsight.models.objective import Method, Normalise
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.distributed import World
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.runs.checkpoint_files import save_checkpoint
from selfsight.utils.runs.checkpoint_writer import CheckpointWriter
from selfsight.utils.training.trainer import Trainer, TrainerOptions


def save(bench: Bench) -> Result:
    """The seconds for which a save of MAE ViT-B holds training, and those of the same save in the foreground."""
    contest = CONTESTS["mae"]
    method = contest.build()
    trainer = contest.trainer(bench, method)
    trainer.step([one_batch(bench, contest.view(method))], 1)
    writer, held, foreground = CheckpointWriter(bench.scratch), [], []
    for _ in range(bench.rounds):
        held.append(bench.seconds(lambda: writer.start({"step": 1, **vars(trainer.state())})))
        writer.wait()
        foreground.append(bench.seconds(lambda: save_checkpoint({"step": 1, **vars(trainer.state())}, bench.scratch)))
    return {
        "first_held_s": held[0],
        "held_s": statistics.median(held),
        "foreground_s": statistics.median(foreground),
        "fraction": statistics.median(held) / statistics.median(foreground),
    }


def muon(bench: Bench, recipe: str, spec: EncoderSpec | None = None) -> Result:
    """The optimiser's part of a step at a recipe's effective batch, from the time of one micro-batch."""
    sources = main_pretrain.build_parser().parse(["--config", recipe])
    spec = spec or EncoderSpec(sources["model"])
    method = MAE.create(build_encoder(spec), spec, Normalise(MEAN, STD), MAE.options_for(spec, sources.values()))
    options = OptimizerOptions("muon")
    trainer = Trainer(method, Schedule(1e-4, 100, 1), options, TrainerOptions(), World(), bench.compute)
    effective = sources["batch_size"] * sources["grad_accumulate"]
    images = effective if spec.model == "vit_nano" else 4 * bench.batch_size
    batch = _noise(bench, method, spec, images)

    def backward() -> None:
        with bench.compute.autocast():
            loss = method(batch)["loss"]
        loss.backward()

    times = [(bench.seconds(backward), bench.seconds(trainer.optimizer.step)) for _ in range(bench.rounds + 1)]
    model, optimizer = (statistics.median(side) for side in zip(*times[1:], strict=True))
    step = model * effective / images + optimizer
    return {"batch": effective, "step_s": step, "optimiser_s": optimizer, "fraction": optimizer / step}


def _noise(bench: Bench, method: Method, spec: EncoderSpec, count: int) -> Batch:
    batch = {
        "images": torch.rand(count, 3, *spec.img_size),
        "ids_shuffle": torch.rand(count, method.mask_cells).argsort(1),
    }
    return {name: tensor.to(bench.compute.device) for name, tensor in batch.items()}


def last_block(bench: Bench, name: str) -> Result:
    """A step whose last blocks compute only the tokens that are read, against one with timm's own forward pass."""
    contest = CONTESTS[name]
    method = contest.build()
    trainer, batch = contest.trainer(bench, method), one_batch(bench, contest.view(method))

    def step() -> None:
        trainer.step([dict(batch)], 1)

    def step_with_whole_blocks() -> None:
        with mock.patch(
            "selfsight.models.encoders.partial_block.block_output", lambda block, x, wanted: select(block(x), wanted)
        ):
            step()

    return bench.compare(step, step_with_whole_blocks, bench.batch_size)


OVERHEADS: dict[str, Callable[[Bench], Result]] = {
    "save": save,
    "muon_vit_s": partial(muon, recipe="pretrain_fast_vit_s"),
    "muon_vit_b": partial(muon, recipe="pretrain_fast_vit_b"),
    "muon_race": partial(muon, recipe="race_fast", spec=EncoderSpec("vit_nano", (32, 32), 3, 4)),
    "last_block_moco": partial(last_block, name="moco"),
}
