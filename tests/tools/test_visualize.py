"""tools.visualize."""

import shutil

import numpy as np
import torch
from PIL import Image
from running import refused, run
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from selfsight.utils.evaluation.feature_pictures import pca_colours


def test_neighbours_are_those_of_the_features(pretrained, clothes, tmp_path):
    root = shutil.copytree(clothes / "val", tmp_path / "data")
    (root / "bag" / "0.png").write_bytes(b"")
    flags = f"--pretrained {pretrained}/encoder --root {root} --num_workers 0"
    run("predict", f"{flags} --output {tmp_path}/features.npz")
    printed = run("visualize", f"{flags} --output {tmp_path}/learnt.png --rows 3 --neighbours 2")
    saved = np.load(tmp_path / "features.npz")
    nearest = NearestNeighbors(n_neighbors=2, metric="cosine").fit(saved["features"]).kneighbors()[1]
    for query in (0, 12, 24):
        assert f"{saved['paths'][query]}: {', '.join(saved['paths'][nearest[query]])}\n" in printed
    assert Image.open(tmp_path / "learnt.png").width == 4 * 164
    assert "ends in .png" in refused("visualize", f"{flags} --output {tmp_path}/learnt.pdf")


def test_the_colours_are_the_principal_components():
    maps = torch.randn(3, 6, 5, 7, generator=torch.Generator().manual_seed(0)) * torch.arange(1.0, 7)[:, None, None]
    expected = PCA(3).fit_transform(maps.permute(0, 2, 3, 1).flatten(0, 2).numpy())
    found = pca_colours(maps).permute(0, 2, 3, 1).flatten(0, 2).numpy()
    for ours, theirs in zip(found.T, expected.T, strict=True):
        is_unclipped = (ours > 0) & (ours < 1)
        assert abs(np.corrcoef(ours[is_unclipped], theirs[is_unclipped])[0, 1]) > 0.9999 and is_unclipped.mean() > 0.9
