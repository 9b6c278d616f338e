"""What a run lets go of."""

import gc
import weakref

import pytest
from running import run

from selfsight.utils.training.trainer import Trainer


@pytest.mark.parametrize(("script", "flags"), [("finetune", ""), ("lincls", "--cache_features")])
def test_a_finished_fold_frees_its_model_at_once(script, flags, tiny, pretrained, tmp_path, monkeypatch):
    weights, alive, begin = [], [], Trainer.__init__

    def counting(trainer, objective, *arguments, **options):
        weights.append([weakref.ref(weight) for weight in objective.parameters()])
        alive.append(sum(any(weight() is not None for weight in own) for own in weights))
        begin(trainer, objective, *arguments, **options)

    monkeypatch.setattr(Trainer, "__init__", counting)
    gc.disable()  # Python searches for cycles by the number of objects, whatever their size.
    try:
        run(script, f"{tiny} --pretrained {pretrained}/encoder {flags} --folds 2 --max_epoch 1 --output_dir {tmp_path}")
    finally:
        gc.enable()
    assert alive == [1, 2, 2]  # the run's own, and one fold's
