"""The post-norm ViT of data2vec 2.0 (Baevski et al. 2022). Import this module, and timm can load its exports."""

from typing import Any

from timm.layers import PatchEmbed
from timm.models import PretrainedCfg, build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from selfsight.models.encoders.vit import init_fixed_positions

default_cfgs = generate_default_cfgs(  # timm looks for this name
    {"post_norm_vit": PretrainedCfg(fixed_input_size=True, first_conv="patch_embed.proj", classifier="head")}
)


class PostNormBlock(Block):
    """It normalises each sum, where timm's ResPostBlock normalises each branch."""

    def forward(self, tokens: Tensor, *, with_mlp_output: bool = False) -> Any:
        tokens = self.norm1(tokens + self.drop_path1(self.ls1(self.attn(tokens))))
        mlp_output = self.mlp(tokens)
        tokens = self.norm2(tokens + self.drop_path2(self.ls2(mlp_output)))
        return (tokens, mlp_output) if with_mlp_output else tokens


def is_post_norm(model: Any) -> bool:
    return isinstance(model, VisionTransformer) and isinstance(model.blocks[0], PostNormBlock)


@register_model
def post_norm_vit(pretrained: bool = False, **arguments: Any) -> VisionTransformer:
    """An architecture of its own: under the name of one of timm's, the same tensors would compute something else."""
    return build_model_with_cfg(_build, "post_norm_vit", pretrained, **arguments)


def _build(global_pool: str = "token", fc_norm: bool | None = None, **arguments: Any) -> VisionTransformer:
    """ViT-B/16, unless the arguments say otherwise."""
    fc_norm = global_pool == "avg" if fc_norm is None else fc_norm
    vit = VisionTransformer(
        global_pool=global_pool,
        fc_norm=fc_norm,
        final_norm=fc_norm,  # the last block ends in a norm, so only a mean of the patches gets another
        pre_norm=True,
        no_embed_class=True,
        embed_layer=_patch_embedding_with_bias,
        block_fn=PostNormBlock,
        **arguments,
    )
    # timm has started the linear layers as the authors do.
    nn.init.xavier_uniform_(vit.patch_embed.proj.weight.view(vit.embed_dim, -1))
    if vit.cls_token is not None:
        nn.init.normal_(vit.cls_token)
    init_fixed_positions(vit)
    vit.pos_embed.requires_grad_(False)  # in fine-tuning too
    return vit


def _patch_embedding_with_bias(**arguments: Any) -> PatchEmbed:
    """timm leaves the bias out wherever a norm comes before the blocks."""
    return PatchEmbed(**arguments | {"bias": True})
