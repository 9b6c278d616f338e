"""Puts weights into a model, adapting what can be adapted, and accounts for every tensor."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from timm.layers import resample_patch_embed
from timm.models import VisionTransformer, adapt_input_conv
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, timm_config
from selfsight.models.encoders.positions import resize_positions
from selfsight.models.objective import Method
from selfsight.models.weights.formats import attention_heads
from selfsight.models.weights.tensor_names import State
from selfsight.models.weights.weights import Weights, classifier_prefixes
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

# Norms between the last block and the classifier. They come and go with the way of pooling.
FINAL_NORMS = ("fc_norm.", "head.norm.")

ENCODERS = ("encoder.", "momentum.encoder.", "teacher.encoder.")  # within a method
START = "start."  # a method's copy of the weights that its own run began with


@dataclass
class Report:
    loaded: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)

    def print(self, weights: Weights) -> None:
        place = f", under {weights.file.prefix!r}" if weights.file and weights.file.prefix else ""
        log.info(f"Loaded {len(self.loaded)} tensors from {weights.source} ({weights.kind}{place})")
        for title, names in (("adapted", self.adapted), ("dropped", self.dropped), ("started fresh", self.fresh)):
            if names:
                log.info(f"  {title}: {', '.join(names) if title == 'adapted' else _summarise(names)}")


def _summarise(names: Iterable[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name.partition(".")[0], []).append(name)
    return ", ".join(", ".join(group) if len(group) < 3 else f"{top}.* ({len(group)})" for top, group in groups.items())


def load_encoder(encoder: Encoder, spec: EncoderSpec, weights: Weights, *, keep_head: bool = True) -> Report:
    """Only the classifier and the norm before it may be missing or left over."""
    _require_same_heads(encoder, spec, weights)
    classifier = classifier_prefixes(spec.model)
    stored = {name: tensor for name, tensor in weights.encoder.items() if keep_head or not name.startswith(classifier)}
    report = _load(encoder, stored, encoder, spec, weights)
    report.dropped += sorted(weights.encoder.keys() - stored.keys()) + list(weights.method_state)

    optional = (*classifier, *FINAL_NORMS)
    swaps_norm = any("fc_norm.weight" in state for state in (weights.encoder, encoder.state_dict()))
    if swaps_norm:
        optional += ("norm.",)
    verb = "has the shapes of" if "model" in weights.guessed else "is"
    advice = "Check --model" + (f": the file {verb} a {model}." if (model := weights.settings.get("model")) else ".")
    if missing := [name for name in report.fresh if not name.startswith(optional)]:
        name = missing[0]
        problem = f"lacks {name}"
        if name in stored:
            problem = f"has {name} as {tuple(stored[name].shape)}, not {tuple(encoder.state_dict()[name].shape)}"
        more = f" ({len(missing)} tensors in all)" if len(missing) > 1 else ""
        advice = (
            "The file holds only part of that model, or uses other tensor names."
            if model == spec.model and name not in stored
            else advice
        )
        raise UserError(f"{weights.source} does not fit {spec.model}: it {problem}{more}. {advice}")
    if extra := [name for name in report.dropped if name in stored and not name.startswith((*optional, "mask_token"))]:
        raise UserError(f"{weights.source} does not fit {spec.model}, which has no {extra[0]}. {advice}")
    return report


def load_method(method: Method, spec: EncoderSpec, weights: Weights, report: Report) -> None:
    """The parts around the encoder. Those that do not fit start fresh."""
    stored = {name: tensor for name, tensor in weights.method_state.items() if not name.startswith(START)}
    own = _load(method, stored, method.encoder, spec, weights)
    report.loaded += own.loaded
    report.adapted += own.adapted
    report.dropped = [name for name in report.dropped if name not in own.loaded]
    # A momentum encoder or a teacher that is not in the file has already been copied from the loaded one.
    report.fresh += [name for name in own.fresh if not name.startswith((*ENCODERS, START))]


def _require_same_heads(encoder: Encoder, spec: EncoderSpec, weights: Weights) -> None:
    if isinstance(encoder, VisionTransformer) and (trained := attention_heads(weights)):
        heads = getattr(getattr(encoder.blocks[0], "attn", None), "num_heads", trained)
        if heads != trained:
            raise UserError(
                f"{weights.source} is {weights.kind} with {trained} attention heads, and {spec.model} has {heads}: it "
                f"would compute nonsense. Use --model {weights.settings.get('model') or f'with {trained} heads'}."
            )


def _load(module: nn.Module, stored: State, encoder: Encoder, spec: EncoderSpec, weights: Weights) -> Report:
    report, state = Report(), module.state_dict()
    for name, target in state.items():
        value, change = _adapt(name, stored[name], target, encoder, spec, weights) if name in stored else (None, "")
        if value is not None and value.shape == target.shape:
            if not value.isfinite().all():
                raise UserError(f"{weights.source} holds values that are not finite in {name}. Use other weights.")
            target.copy_(value)
            report.loaded.append(name)
            if change:
                report.adapted.append(f"{name} ({change})")
        elif not name.endswith("num_batches_tracked"):
            report.fresh.append(name)
    report.dropped = sorted(stored.keys() - set(report.loaded))
    return report


def _adapt(
    name: str, value: Tensor, target: Tensor, encoder: Encoder, spec: EncoderSpec, weights: Weights
) -> tuple[Tensor, str]:
    """The value in the target's shape, where there is a sound way to get it, and what was done."""
    if name.endswith("pos_embed") and isinstance(encoder, VisionTransformer) and value.shape[2:] == target.shape[2:]:
        return _resize_positions(value, target, encoder.patch_embed.grid_size, weights)
    if value.shape == target.shape:
        return value, ""
    if value.squeeze().shape == target.squeeze().shape and value.ndim != target.ndim:  # a 1×1 convolution as a matrix
        return value.reshape(target.shape), ""
    first = timm_config(spec.model).first_conv or ()
    firsts = "|".join(map(re.escape, [first] if isinstance(first, str) else first))
    changes = []
    if (
        re.fullmatch(rf"((momentum\.|teacher\.)?encoder\.)?({firsts})(\.0)?\.weight", name)
        and value.ndim == target.ndim == 4
    ):
        if value.shape[1] != target.shape[1]:
            changes.append(f"{value.shape[1]} to {target.shape[1]} channels")
            value = adapt_input_conv(target.shape[1], value, base_chans=value.shape[1])
        if value.shape[2:] != target.shape[2:] and isinstance(encoder, VisionTransformer):
            changes.append(f"patch {value.shape[2]} to {target.shape[2]}")
            value = resample_patch_embed(value.float(), list(target.shape[2:]), antialias=True)
    elif name.startswith("decoder.pred.") and spec.img_dim == 1 and len(value) == 3 * len(target):
        changes.append("colour to grey")
        value = value.unflatten(0, (-1, 3)).mean(1)
    return value, ", ".join(changes)


def _resize_positions(value: Tensor, target: Tensor, grid: Sequence[int], weights: Weights) -> tuple[Tensor, str]:
    size, patch = weights.trained_size or weights.settings.get("img_size"), weights.settings.get("patch_size")
    if not (size and patch):
        return value, ""
    old, prefix = (size[0] // patch, size[-1] // patch), target.shape[1] - grid[0] * grid[1]
    if old == tuple(grid) or value.shape[1] != prefix + old[0] * old[1]:
        return value, ""
    return resize_positions(value, old, grid, weights.resizing), f"{old[0]}×{old[1]} to {grid[0]}×{grid[1]}"
