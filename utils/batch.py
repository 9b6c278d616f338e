"""The form in which images reach a model."""

from torch import Tensor

# "images" (B, C, H, W): channels-last, uint8 or float32 from 0 to 1. "items" (B,): their places in the set.
# With labels, "targets" (B, ...). A view or a method may add more.
Batch = dict[str, Tensor]
