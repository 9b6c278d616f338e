"""Finds a network in whatever training code has put around it: nested containers, and the prefixes of modules."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from selfsight.models.encoders.build import timm_config
from selfsight.models.weights.tensor_names import State, under
from selfsight.models.weights.weights import first_name
from selfsight.utils.errors import UserError

CONTAINERS = ("model", "state_dict", "module", "model_state_dict")  # what lies beside one of these is not the model
PARALLEL_AND_COMPILED = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
# Each row has beginnings of names that lie side by side at the root of a network. The first row that fits is taken.
ROOTS = (
    ("base_encoder.", "momentum_encoder."),
    ("sparse_encoder.sp_cnn.",),
    ("embeddings.patch_embeddings.",),
    ("cls_token", "patch_embed."),
    ("class_token", "conv_proj."),
    ("downsample_layers.0.0.", "stages."),
    ("features.1.0.layer_scale",),
)
FOLLOWERS = {"ema", "momentum", "target", "k", "swa", "averaged"}  # words in the name of a copy that trails the model
HEADS = ("head", "fc", "classifier", "mask_token")  # in which two copies of one network may differ


def named_tensors(source: str, content: Any) -> State:
    """Nested containers become dotted names, like nested modules."""
    if isinstance(content, Mapping):
        for key in CONTAINERS:
            if isinstance(content.get(key), Mapping) and (state := dict(_flattened(content[key], "", set()))):
                return state
    if not (state := dict(_flattened(content, "", set()))):
        raise UserError(f"{source} holds no named tensors. Give a state dict, or a checkpoint with one under 'model'.")
    return state


def _flattened(container: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if id(container) in seen:  # a pickle may hold itself
        return
    seen.add(id(container))
    if isinstance(container, list | tuple):
        for index, value in enumerate(container):
            yield from _flattened(value, f"{prefix}{index}.", seen)
    elif isinstance(container, Mapping) and "param_groups" not in container:  # which is an optimiser's state
        for key, value in container.items():
            if isinstance(value, Tensor):
                yield prefix + PARALLEL_AND_COMPILED.sub("", str(key)), value
            else:
                yield from _flattened(value, f"{prefix}{key}.", seen)


def prefix_by_format(source: str, state: State) -> str | None:
    """Of a network whose names tell what it is."""
    for first, *others in ROOTS:
        prefixes = [
            prefix
            for prefix in _prefixes_before(first, state)
            if all(any(name.startswith(prefix + other) for name in state) for other in others)
        ]
        if prefixes:
            return _choose(source, state, prefixes)
    return None


def prefix_by_model(source: str, state: State, model: str) -> str | None:
    """Of any timm model, by the name of its first layer."""
    # Inner layers may have the same name, as a ResNet's conv1 do, but they have more inputs than an image has channels.
    inputs = {name: tensor.shape[1] for name, tensor in state.items() if tensor.ndim == 4}
    channels = max(3, min((count for count in inputs.values() if count > 1), default=3))
    stems = [name for name, count in inputs.items() if count <= channels]
    prefixes = _prefixes_before(f"{first_name(timm_config(model).first_conv)}.", stems)
    return _choose(source, state, prefixes) if prefixes else None


def _prefixes_before(beginning: str, names: Iterable[str]) -> list[str]:
    pattern = re.compile(f"(?<![A-Za-z0-9]){re.escape(beginning)}")
    return sorted({name[: found.start()] for name in names if (found := pattern.search(name))})


def _choose(source: str, state: State, prefixes: Sequence[str]) -> str:
    """Of several copies of one network: the teacher, else the one that was trained. Any other choice is the user's."""
    # A teacher counts even if it was not recognised, lest its student be taken in its place.
    teachers = ("teacher".join(prefix.rsplit("student", 1)) for prefix in prefixes)
    prefixes = sorted({*prefixes, *(prefix for prefix in teachers if under(state, prefix))})
    bodies = {
        prefix: {name: tensor for name, tensor in under(state, prefix).items() if not name.startswith(HEADS)}
        for prefix in prefixes
    }
    best = min(map(_rank, prefixes))
    chosen, *rivals = [prefix for prefix in prefixes if _rank(prefix) == best]
    shapes = [{name: tensor.shape for name, tensor in body.items()} for body in bodies.values()]
    if all(each == shapes[0] for each in shapes) and all(
        torch.equal(tensor, bodies[rival][name]) for rival in rivals for name, tensor in bodies[chosen].items()
    ):
        return chosen
    raise UserError(
        f"{source} holds several networks, under {' and '.join(map(repr, prefixes[:4]))}. Save the state dict of the "
        "one that you mean, and give that file."
    )


def _rank(prefix: str) -> tuple[int, int]:
    """Words are counted, since the prefix that all copies share may have them too."""
    words = re.findall("[a-z]+", prefix.lower())
    return -words.count("teacher"), sum(word in FOLLOWERS for word in words)
