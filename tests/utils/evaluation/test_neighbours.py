from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

from selfsight.utils.evaluation import neighbours


@given(rows=st.integers(2, 60), count=st.integers(0, 70), at_once=st.integers(1, 20), seed=st.integers(0, 99))
def test_the_search_is_scikit_learns_however_the_bank_is_cut(rows, count, at_once, seed):
    features = np.random.default_rng(seed).standard_normal((rows, 8)).astype(np.float32)
    expected = NearestNeighbors(n_neighbors=rows - 1, metric="cosine").fit(features).kneighbors()[1][:, :count]
    with mock.patch.multiple(neighbours, BANK_ROWS=at_once, QUERY_ROWS=at_once):
        found = neighbours.nearest_others(torch.from_numpy(features), torch.arange(rows), count)
    assert found.tolist() == expected.tolist()


def test_an_image_is_not_its_own_neighbour_even_among_copies():
    found = neighbours.nearest_others(torch.ones(9, 4), torch.arange(9), 3)
    assert found.shape == (9, 3) and (found != torch.arange(9)[:, None]).all()
