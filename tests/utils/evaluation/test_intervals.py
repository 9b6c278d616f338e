import numpy as np
import pytest
import torch
from scipy import stats

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks import TASKS
from selfsight.utils.evaluation import intervals
from selfsight.utils.evaluation.calibration import fit_temperature
from selfsight.utils.evaluation.scores import Scored


def draw_groups(rng, images, is_grouped):
    """Groups of 1 to 12 images, each with an effect that its images share."""
    groups = np.repeat(np.arange(images), rng.integers(1, 13, images))[:images] if is_grouped else np.arange(images)
    return groups, rng.standard_normal(images)[groups]


def scored(name, groups, outputs, targets):
    task = TASKS[name]("abc"[: outputs.shape[1]])
    records = {key: value.numpy() for key, value in task.record(torch.tensor(outputs), torch.tensor(targets)).items()}
    records |= {"items": np.arange(len(groups)), "loss": np.zeros(len(groups)), "known": np.isfinite(targets).ravel()}
    return Scored(task, records, ImageSet(None, records["items"], groups=groups)).entry()


def coverage(found, truth):
    return np.mean([low <= truth <= high for low, high in found])


@pytest.mark.parametrize(("images", "is_grouped"), [(60, False), (400, False), (200, True), (1000, True)])
@pytest.mark.parametrize("accuracy", [0.5, 0.85])
def test_an_accuracys_interval_covers_the_truth(images, is_grouped, accuracy):
    rng, found = np.random.default_rng(0), []
    for _ in range(1000):
        groups, effects = draw_groups(rng, images, is_grouped)
        is_right = (effects + rng.standard_normal(images)) / 2**0.5 < stats.norm.ppf(accuracy)
        error = intervals.error_of_percentage(is_right, groups)
        found.append(intervals.percent_interval(100 * is_right.mean(), *error, most_draws=images))
    assert 0.92 <= coverage(found, 100 * accuracy) <= 0.98


@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_jackknife_covers_an_error_and_a_mean_over_classes(is_grouped):
    rng, errors, balanced = np.random.default_rng(0), [], []
    for _ in range(600):
        groups, effects = draw_groups(rng, 300, is_grouped)
        noise, labels = (effects + rng.standard_normal(300)) / 2**0.5, rng.random(300) < 0.3
        is_right = noise < stats.norm.ppf(np.where(labels, 0.6, 0.9))

        def metrics(kept, noise=noise, labels=labels, is_right=is_right):
            recalls = is_right[kept & labels].mean(), is_right[kept & ~labels].mean()
            return {"rmse": np.sqrt(np.square(noise[kept]).mean()), "balanced": 50 * sum(recalls)}

        values, replicates = metrics(np.ones(300, bool)), intervals.jackknife(metrics, intervals.deal_blocks(groups))
        spread = {name: intervals.jackknife_error(np.array(own)) for name, own in replicates.items()}
        errors.append(intervals.positive_interval(values["rmse"], *spread["rmse"]))
        balanced.append(intervals.percent_interval(values["balanced"], *spread["balanced"], most_draws=np.inf))
    assert 0.92 <= coverage(errors, 1) <= 0.98 and 0.92 <= coverage(balanced, 75) <= 0.98


@pytest.mark.parametrize("right", [0, 31, 136])
def test_without_groups_an_accuracy_has_wilsons_interval(right):
    entry = scored("classify", np.arange(136), np.eye(2)[(np.arange(136) >= right) * 1], np.zeros(136, int))
    expected = stats.binomtest(right, 136).proportion_ci(method="wilson")
    assert (entry["acc1"]["low"], entry["acc1"]["high"]) == pytest.approx(np.multiply(expected, 100), abs=0.2)


def test_repeating_each_image_within_its_group_narrows_nothing():
    rng = np.random.default_rng(0)
    outputs, targets = rng.standard_normal((40, 1)), rng.standard_normal((40, 1))
    once, tenfold = (
        scored("regress", *(np.repeat(part, times, 0) for part in (np.arange(40), outputs, targets)))
        for times in (1, 10)
    )
    for name in ("rmse", "mae", "r2"):
        assert (
            tenfold[name] == pytest.approx(once[name]) and once[name]["low"] < once[name]["value"] < once[name]["high"]
        )


@pytest.mark.parametrize("name", ["classify", "multilabel"])
def test_the_temperature_is_the_one_that_made_the_targets(name):
    torch.manual_seed(0)
    logits = 6 * torch.randn(6000, 3)
    targets = (logits / 3).softmax(1).multinomial(1)[:, 0] if name == "classify" else (logits / 3).sigmoid().bernoulli()
    records = {"logits": logits.numpy(), "targets": targets.numpy()}
    assert fit_temperature(TASKS[name]("abc"), records) == pytest.approx(3, rel=0.06)


def test_a_few_right_answers_do_not_make_a_model_certain():
    records = {"logits": np.tile(np.float32([4, -4]), (8, 1)), "targets": np.zeros(8, int)}
    temperature = fit_temperature(TASKS["classify"]("ab"), records)
    assert 1 / (1 + np.exp(-8 / temperature)) == pytest.approx(9 / 10, abs=1e-3)  # Laplace's rule


def test_two_groups_that_happen_to_agree_give_a_wide_interval():
    is_right = np.r_[np.arange(18) < 12, np.arange(19) < 13]
    entry = scored("classify", np.arange(37) >= 18, np.eye(2)[~is_right * 1], np.zeros(37, int))
    assert entry["acc1"]["high"] - entry["acc1"]["low"] > 70


def test_images_without_a_target_are_not_counted():
    targets = np.where(np.arange(36) < 4, np.arange(36.0), np.nan)[:, None]
    entry = scored("regress", np.arange(36) // 2, np.zeros((36, 1)), targets)
    assert (entry["images"], entry["groups"]) == (4, 2) and entry["rmse"]["high"] > 10 * entry["rmse"]["value"]
