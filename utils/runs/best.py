"""Which evaluation is the best so far. Scores compete only if they were measured on the same images."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from selfsight.utils.log import log

ACCEPT = "If the validation set is meant to differ, resume with --accept_changed_data, which chooses the best anew."


class Verdict(Enum):
    WORSE = auto()
    BETTER = auto()
    NEW_CONTEST = auto()  # the earlier best cannot be compared, and is set aside


def metric_of(result: Mapping[str, Any]) -> str:
    return result.get("metric", "acc1")  # the first release had no other


def score_of(result: Mapping[str, Any]) -> float:
    """Higher is better."""
    return result[metric_of(result)] * result.get("direction", 1)


def judge(winner: Mapping[str, Any], best: Mapping[str, Any] | None, *, accepts_change: bool) -> Verdict:
    if best is None:
        return Verdict.BETTER
    if metric_of(winner) != metric_of(best):
        log.warning(f"The best so far was chosen by {metric_of(best)}. It is chosen anew by {metric_of(winner)}.")
        return Verdict.NEW_CONTEST
    is_same_set = all(best.get(key) in (None, winner.get(key)) for key in ("val_fingerprint", "val_sizes"))
    before, now = best.get("val_images", winner.get("val_images", 0)), winner.get("val_images", 0)
    if is_same_set and before == now:
        return Verdict.BETTER if score_of(winner) > score_of(best) else Verdict.WORSE
    change = f"This score is on {now} validation images, and the best so far on {before}"
    if not is_same_set:
        change += " of another set"
    if accepts_change or (is_same_set and now > before):
        log.warning(f"{change}, so the two are not compared. The best is chosen anew from here.")
        return Verdict.NEW_CONTEST
    log.warning(f"{change}, so the two are not compared, and the best stays that of epoch {best['epoch']}. {ACCEPT}")
    return Verdict.WORSE
