"""What a file of weights leaves open, where a wrong guess would change every output and nothing would show it."""

from selfsight.models.encoders.build import VITS, published_means
from selfsight.models.weights.model_io import IMAGENET_MEAN
from selfsight.models.weights.weights import Weights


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
    return undecided | weights.undecided


def _same_but_for_heads(model: str) -> list[str]:
    if (size := VITS.get(model)) is None:
        return []
    return [name for name, other in VITS.items() if other != size and other._replace(heads=size.heads) == size]


def _other_means(model: str) -> list[tuple[float, ...]]:
    """Than ImageNet's, which all of MoCo's weights have."""
    return [] if model.startswith("moco_") else sorted(published_means(model) - {tuple(IMAGENET_MEAN)})
