"""Draws what an encoder has learnt: the principal components of its patch features, and each image's neighbours."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.objective import Normalise
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.pictures import lay_out, note_on_channels

OUTLIERS = 0.02  # at each end of a component, so that a few patches of high norm do not take all the colour


def pca_colours(maps: Tensor) -> Tensor:
    """(B, D, h, w) to (B, 3, h, w) from 0 to 1. All images share the components, so like parts get like colours."""
    from sklearn.decomposition import PCA

    patches = maps.permute(0, 2, 3, 1).flatten(0, 2).float().numpy()
    with np.errstate(invalid="ignore"):  # collapsed features have no variance to explain
        scores = torch.from_numpy(PCA(min(3, *patches.shape), random_state=0).fit_transform(patches))
    scores = F.pad(scores, (0, 3 - scores.shape[1]))
    low, high = scores.quantile(torch.tensor([OUTLIERS, 1 - OUTLIERS]), dim=0)
    colours = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    return colours.unflatten(0, (len(maps), *maps.shape[2:])).permute(0, 3, 1, 2)


@torch.no_grad()
def draw_features(encoder: Encoder, normalise: Normalise, images: Tensor, among: int) -> np.ndarray:
    """`images` is (rows, 1 + neighbours, C, H, W), as a loader gives them. `among` is how many were searched."""
    shown = images.cpu() / 255 if images.dtype == torch.uint8 else images.cpu()
    columns, notes = {"image": shown[:, 0]}, note_on_channels(images.shape[2])
    try:
        maps = summary_and_map(encoder, normalise(images[:, 0].to(normalise.mean.device)))[1].cpu()
        columns["PCA of patches"] = F.interpolate(pca_colours(maps.nan_to_num()), images.shape[3:])
    except UserError:
        notes.append("This model has no grid of patch features.")
    columns |= {f"neighbour {place}": shown[:, place] for place in range(1, images.shape[1])}
    if images.shape[1] > 1:
        notes.append(f"Neighbours by cosine, among {among} images.")
    return lay_out(columns, notes)
