"""Finds a network's repeated blocks, which are the units of sharding, of compilation and of Muon."""

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Modules whose class is named a block; elsewhere, the innermost members of lists that have several layers."""

    def search(part: nn.Module, is_listed: bool) -> list[nn.Module]:
        if type(part).__name__.endswith(("Block", "Bottleneck")):
            return [part]
        children = [child for name, child in part.named_children() if name not in ("stem", "patch_embed")]
        inner = [block for child in children for block in search(child, isinstance(part, CONTAINERS))]
        has_layers = sum(any(True for _ in child.parameters()) for child in children) > 1
        return [part] if is_listed and has_layers and not inner and not isinstance(part, CONTAINERS) else inner

    return search(module, is_listed=False)
