"""The ridge head, the graph, spreading and picking, on synthetic features."""

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import make_moons
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import kneighbors_graph

from selfsight.models.encoders.block_features import Standardise
from selfsight.utils.few_labels import graph
from selfsight.utils.few_labels.embedding import Embedding, Projection
from selfsight.utils.few_labels.picking import pick, pick_next
from selfsight.utils.few_labels.ridge import Ridge
from selfsight.utils.few_labels.spreading import Spreader


def embedded(vectors):
    half = vectors.shape[1] // 2
    unit = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    return Embedding(Projection(Standardise([half, half]), np.eye(2 * half), np.repeat([False, True], half)), unit)


def blobs(sizes, noise, seed=0, width=32):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    return embedded(
        rng.normal(size=(len(sizes), width))[labels] + noise * rng.normal(size=(len(labels), width))
    ), labels


def test_ridge_and_its_left_out_error_equal_scikit_learns_fits():
    rng = np.random.default_rng(0)
    vectors, targets, weights = rng.normal(size=(12, 20)), np.eye(3)[np.arange(12) % 3], rng.uniform(0.5, 2, 12)
    weights /= weights.mean()

    def reference(rows):
        return linear_model.Ridge(0.7).fit(vectors[rows], targets[rows], weights[rows]).predict(vectors)

    ridge, expected = Ridge.of(vectors, targets, weights), reference(np.arange(12))
    found = ridge.fit(np.full(20, 0.7))(vectors)
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=1e-5)
    errors = [np.square(reference(np.arange(12) != row)[row] - targets[row]).sum() for row in range(12)]
    assert ridge.left_out_error(np.full(20, 0.7)) == pytest.approx(weights @ errors)


def test_the_graph_has_the_true_neighbours_and_the_approximate_one_nearly_all(monkeypatch):
    embedding, _ = blobs([60] * 50, 0.7)
    true = kneighbors_graph(embedding.directions(np.arange(3000)), graph.NEIGHBOURS).toarray() > 0
    assert np.mean((graph.neighbour_graph(embedding).toarray() > 0) != (true | true.T)) < 1e-5
    monkeypatch.setattr(graph, "EXACT_UP_TO", 100)
    assert (graph.neighbour_graph(embedding).toarray() > 0)[true].mean() > 0.95


def test_two_labels_spread_along_two_moons():
    points, labels = make_moons(120, noise=0.04, random_state=0)
    rng = np.random.default_rng(0)
    embedding = embedded(np.cos(points @ rng.normal(size=(2, 512)) * 3 + rng.uniform(0, 6.3, 512)))
    given = np.array([np.flatnonzero(labels == label)[points[labels == label, 1].argmax()] for label in (0, 1)])
    rest, spreader = np.setdiff1d(np.arange(120), given), Spreader(embedding, 2)
    alone, spread = (spreader.fit(given, labels[given], pool)(embedding.vectors).argmax(1) for pool in (rest[:0], rest))
    assert np.mean(alone == labels) < 0.85 and np.mean(spread == labels) > 0.95


def test_spreading_pays_with_unequal_classes_strangers_an_unreadable_image_and_a_class_without_labels():
    own, given, gains = np.setdiff1d(np.arange(520), 7), np.r_[:20, 400:405, 500:502], []
    for seed in range(10):
        embedding, labels = blobs([400, 100, 20, 260], 1.5, seed)  # the last are strangers
        embedding.vectors[7] = np.nan
        rest, spreader = np.setdiff1d(np.arange(780), given), Spreader(embedding, 4)
        heads = [spreader.fit(given, labels[given], pool) for pool in (rest[:0], rest)]
        alone, spread = (head(embedding.vectors[own]).argmax(1) for head in heads)
        assert 3 not in spread
        gains.append(balanced_accuracy_score(labels[own], spread) - balanced_accuracy_score(labels[own], alone))
    assert np.mean(gains) > 0.03


def test_rows_that_a_fit_is_not_given_have_no_say_in_it():
    embedding, labels = blobs([50, 50, 50], 0.3)
    given, rest = np.r_[:3, 50:53], np.r_[3:50, 53:100]
    with_third, without = (
        Spreader(each, 2) for each in (embedding, Embedding(embedding.projection, embedding.vectors[:100]))
    )
    np.testing.assert_allclose(
        *(each.fit(given, labels[given], rest).weight for each in (with_third, without)), atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_first_picks_reach_every_class_and_later_ones_a_class_that_the_labels_lack(seed):
    embedding, labels = blobs([300, 200, 100, 15], 0.5, seed)
    picked = pick(embedding, np.arange(615), 12, seed=seed)
    assert len(set(picked)) == 12 and set(labels[picked[:4]]) == {0, 1, 2, 3}
    given = np.r_[:5, 300:305, 500:505]
    rest = np.setdiff1d(np.arange(615), given)
    more, is_fair = pick_next(
        embedding, rest, 5, given, Spreader(embedding, 3).fit(given, labels[given], rest), seed=seed
    )
    assert 3 in labels[more] and len(set(more) - set(given)) == 5 and is_fair.sum() == 1


def test_picks_are_spread_over_the_groups_counting_the_labels_so_far():
    embedding, _ = blobs([100] * 4, 0.5)
    groups = np.r_[np.zeros(370, int), np.repeat([1, 2, 3], 10)]
    assert np.bincount(groups[pick(embedding, np.arange(400), 12, groups=groups)]).tolist() == [3, 3, 3, 3]
    assert 0 not in groups[pick(embedding, np.arange(4, 400), 9, labelled=np.arange(4), groups=groups)]
    assert sorted(pick(embedding, np.arange(360, 400), 40, groups=groups)) == list(range(360, 400))
