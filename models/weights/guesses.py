"""What a file of weights leaves open, where a wrong guess would change every output and nothing would show it."""

import re

import torch

from selfsight.models.encoders.build import VITS, published_means
from selfsight.models.weights.model_io import IMAGENET_MEAN
from selfsight.models.weights.weights import Weights

OWN_MEAN = re.compile(r"(^|\.)_?(pixel_|image_|img_|input_)?mean$")


def undecided_flags(weights: Weights, model: str) -> dict[str, str]:
    """The flags that only the user can decide, each with a reason that follows the file's name in a sentence."""
    undecided = {}
    if "model" in weights.guessed and (twins := _same_but_for_heads(model)):
        choices = " and ".join(f"{name} has {VITS[name].heads}" for name in (model, *twins))
        undecided["model"] = f"does not name its model, and no shape tells the number of attention heads: {choices}"
    if "mean" in weights.guessed and (others := _other_means(model)):
        known = " or ".join(" ".join(f"{value:.3g}" for value in mean) for mean in (IMAGENET_MEAN, *others))
        reason = f"does not say how its images were normalised, and published weights for {model} have the mean {known}"
        undecided |= {"mean": reason, "std": reason}
    if name := _contradicting_mean(weights):
        reason = f"holds {name}, which may be its images' mean, and is not the one that selfsight would use"
        undecided |= {"mean": reason, "std": reason}
    return undecided | weights.undecided


def _contradicting_mean(weights: Weights) -> str | None:
    """A wrapper may normalise the images itself. Whether from 0 to 1 or to 255, and in which order, it does not say."""
    ours = torch.tensor(weights.settings.get("mean") or IMAGENET_MEAN)
    for name, tensor in weights.file.whole.items() if weights.file else ():
        if OWN_MEAN.search(name) and tensor.numel() == len(ours):
            values = tensor.flatten().float()
            if not any(torch.allclose(values / white, ours, atol=2e-3) for white in (1, 255)):
                return name
    return None


def _same_but_for_heads(model: str) -> list[str]:
    if (size := VITS.get(model)) is None:
        return []
    return [name for name, other in VITS.items() if other != size and other._replace(heads=size.heads) == size]


def _other_means(model: str) -> list[tuple[float, ...]]:
    """Than ImageNet's, which all of MoCo's weights have."""
    return [] if model.startswith("moco_") else sorted(published_means(model) - {tuple(IMAGENET_MEAN)})
