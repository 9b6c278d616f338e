"""The pictures of a report."""

import numpy as np
import pytest

from selfsight.utils.evaluation.report import confusion_picture


def test_names_beyond_ascii_are_drawn_and_never_read_as_formulas():
    pictures = [confusion_picture(np.eye(2, dtype=int), [name, "$\\x$"]) for name in ("Zoë", "Zoé")]
    assert (pictures[0] != pictures[1]).any()


@pytest.mark.parametrize("classes", [2, 60])
def test_a_cell_is_as_dark_as_its_fraction_of_the_true_class(classes):
    confusion = np.zeros((classes, classes), int)
    confusion[: classes // 2, 0], confusion[classes // 2 :, -1] = 1, 1000
    picture = confusion_picture(confusion, [str(number) for number in range(classes)])
    rows, columns = (picture == (8, 48, 107)).all(2).nonzero()  # the darkest of matplotlib's blues
    is_upper = rows < rows.mean()
    assert is_upper.mean() == pytest.approx(0.5, abs=0.05) and columns[is_upper].mean() < columns[~is_upper].mean()
