"""Weights of every format give their own features whatever is around them, or a refusal that names the file."""

import os
import random

import pytest
import torch
from foreign_weights import FORMATS, dinov2, prefixed, timm_resnet, timm_vit

import selfsight
from selfsight.utils.errors import UserError

DRAWS = int(os.environ.get("WRAPPER_DRAWS", "4"))
ATTRIBUTES = [
    "module",
    "_orig_mod",
    "model",
    "backbone",
    "encoder",
    "net",
    "teacher",
    "student",
    "vit",
    "0",
    "my_trunk",
]
KEYS = ["model", "state_dict", "module", "model_state_dict", "teacher", "net", "weights", "checkpoint", 7]
IMAGES = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def wrapped(state, rng):
    """In modules that may have layers of their own, and those in containers that may hold a run's other state."""
    for attribute in rng.choices(ATTRIBUTES, k=rng.randrange(4)):
        state = prefixed(state, f"{attribute}.")
        if attribute not in ("module", "_orig_mod") and rng.random() < 0.5:
            state |= {"probe.weight": torch.ones(2, 5), "neck.conv1.weight": torch.ones(4, 8, 1, 1)}
    content = state
    for key in rng.choices(KEYS, k=rng.randrange(3)):
        optimizer = {"state": {0: {"exp_avg": torch.ones(4, 3, 1, 1)}}, "param_groups": []}
        others = [{}, {"epoch": 3, "loss": torch.ones(())}, {"optimizer": optimizer}, {"ema": prefixed(state, "", 3)}]
        content = rng.choice(others if content is state else others[:3]) | {key: content}
    return [content, 3] if rng.random() < 0.1 else content


def features(case, content, folder, flags):
    torch.save(content, folder / "pytorch_model.bin")
    model = selfsight.load(folder, device="cpu", img_size=32, crop_pct=1, **flags)
    return torch.from_numpy(model.embed(list(IMAGES.numpy())))


@torch.no_grad()
def expected_of(case):
    mean, std = map(torch.tensor, case.statistics)
    return case.features(((IMAGES / 255 - mean) / std).permute(0, 3, 1, 2))


@pytest.mark.parametrize("make", FORMATS)
def test_any_wrapper_gives_the_same_features_and_a_missing_tensor_no_others(make, tmp_path):
    torch.manual_seed(0)
    case, rng = make(), random.Random(make.__name__)
    if case.save_config:
        case.save_config(tmp_path)
        (tmp_path / "model.safetensors").unlink(missing_ok=True)
    expected = expected_of(case)
    for _ in range(DRAWS):
        found = features(case, wrapped(case.state, rng), tmp_path, case.flags)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)

        lost = rng.choice(list(case.state))
        partial = {name: tensor for name, tensor in case.state.items() if name != lost}
        try:
            found = features(case, wrapped(partial, rng), tmp_path, case.flags)
        except UserError as error:
            assert str(tmp_path) in str(error)
        else:
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3, msg=f"Loaded without {lost}")


@pytest.mark.parametrize("make", [timm_vit, timm_resnet])
@pytest.mark.parametrize(
    ("own", "other"), [("teacher_net.", "student_net."), ("encoder_q.", "encoder_k."), ("trunk.", "momentum_trunk.")]
)
def test_of_two_copies_the_teacher_or_the_trained_one_is_taken(make, own, other, tmp_path):
    case = make()
    found = features(case, prefixed(case.state, other, 2) | prefixed(case.state, own), tmp_path, case.flags)
    torch.testing.assert_close(found, expected_of(case), atol=1e-4, rtol=1e-3)


def test_two_networks_of_which_neither_is_the_obvious_one_are_refused(tmp_path):
    case = timm_vit()
    for state in (
        prefixed(case.state, "left.") | prefixed(case.state, "right.", 2),
        prefixed(case.state, "student.") | prefixed(dinov2().state, "teacher."),
        prefixed(case.state, "student.") | prefixed(timm_resnet().state, "teacher."),
    ):
        with pytest.raises(UserError, match="several networks, under '"):
            features(case, state, tmp_path, case.flags)


def test_a_container_that_holds_itself_and_no_tensor_is_refused(tmp_path):
    content = [{"epoch": 1}]
    content.append(content)
    with pytest.raises(UserError, match="no named tensors"):
        features(None, content, tmp_path, {})
