"""LoRA (Hu et al. 2021) by the peft library. Whatever leaves a run has the adapters merged into plain weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder
from selfsight.utils.errors import UserError

BASE, DOWN, UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."  # in peft's names of tensors


def layers_to_adapt(encoder: Encoder, blocks: Sequence[nn.Module]) -> list[str]:
    """Within `blocks`: attention's projection to queries, keys and values; or else every dense layer."""
    inside = {layer for block in blocks for layer in block.modules()}
    dense = [
        name
        for name, layer in encoder.named_modules()
        if layer in inside and type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1
    ]
    return [name for name in dense if name.endswith(".qkv")] or dense


def add_adapters(encoder: Encoder, layers: Sequence[str], rank: int) -> None:
    """Each adapter starts as zero. The other parameters go on training, or not, as they did."""
    try:
        import peft
    except ModuleNotFoundError:
        raise UserError("--lora_rank needs the library peft. Install it: pip install peft") from None
    trains = {parameter: parameter.requires_grad for parameter in encoder.parameters()}
    # An alpha that equals the rank leaves the product of the two matrices unscaled, as `merge_adapters` expects.
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers)), encoder)
    for parameter, did_train in trains.items():
        parameter.requires_grad_(did_train)


def is_adapter(name: str) -> bool:
    return DOWN in name or UP in name


def merge_adapters(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a plain model that computes the same. It needs no peft, so a checkpoint opens anywhere."""
    merged = {name.replace(BASE, "."): tensor for name, tensor in state.items() if not is_adapter(name)}
    for name in (name for name in state if UP in name):
        up, down, plain = state[name], state[name.replace(UP, DOWN)], name.replace(UP, ".")
        merged[plain] = merged[plain] + (up.flatten(1) @ down.flatten(1)).reshape(merged[plain].shape)
    return merged
