"""Enters data2vec 2.0's parts in a race, each on top of MAE: --plugin benchmarks/race_parts.py --method mae_parts

--masks_per_image N   several masks of each image
--mask_block 3        inverse block masks
--conv_decoder        the convolutional decoder

They are a plugin so that MAE gains a flag only for a part that has won.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.methods import METHODS
from selfsight.models.methods.data2vec import ConvDecoder
from selfsight.models.methods.mae import MAE, MAEOptions
from selfsight.models.objective import Normalise
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import Scope, switch


@dataclass(frozen=True)
class PartsOptions(MAEOptions):
    """Without any flag, it is MAE."""

    masks_per_image: int = 1
    mask_block: int = 1
    mask_adjust: float = 0.07
    conv_decoder: bool = switch("mae_parts: data2vec's decoder in place of attention", scope=Scope.FIXED)
    decoder_kernel: int = 3
    decoder_groups: int = 16


class MAEWithParts(MAE):
    Options = PartsOptions
    views = "block_masks"

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: PartsOptions) -> None:
        super().__init__(encoder, spec, normalise, options)
        self.options, self.grid = options, encoder.patch_embed.grid_size
        if options.conv_decoder:
            if options.decoder == "cross":
                raise UserError("--conv_decoder and --decoder cross each choose a decoder. Keep one of them.")
            widths = (encoder.embed_dim, options.decoder_dim, self.patch**2 * spec.img_dim)
            shape = {"depth": options.decoder_depth, "kernel": options.decoder_kernel, "groups": options.decoder_groups}
            self.decoder: Any = ConvDecoder(self.grid, *widths, **shape)
            if options.zero_init:
                nn.init.zeros_(self.decoder.proj.weight)

    def view_options(self) -> dict[str, Any]:
        own = {name: getattr(self.options, name) for name in ("mask_ratio", "mask_block", "mask_adjust")}
        return own | {"masks": self.options.masks_per_image, "grid": self.grid}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each of an image's M masks is a row of MAE's batch."""
        ids_shuffle = batch["ids_shuffle"]  # (B, M, patches)
        images = batch["images"].repeat_interleave(ids_shuffle.shape[1], dim=0)
        return super().forward({"images": images, "ids_shuffle": ids_shuffle.flatten(0, 1)})

    def forward_decoder(self, latent: list[Tensor], ids_keep: Tensor, ids_masked: Tensor) -> Tensor:
        if self.options.conv_decoder:
            return self.decoder(latent[-1][:, -self.visible :], ids_keep, ids_masked, self.recompute)
        return super().forward_decoder(latent, ids_keep, ids_masked)


METHODS["mae_parts"] = MAEWithParts
