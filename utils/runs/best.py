"""Which evaluation is the best so far. Scores are compared only if they were measured on the same images."""

from enum import Enum, auto

from selfsight.utils.log import log
from selfsight.utils.runs.progress import Score

ACCEPT = (
    "If the validation set is meant to differ, resume with --accept_changed_data, which backs up the best weights and "
    "restarts the comparison."
)


class Verdict(Enum):
    WORSE = auto()
    BETTER = auto()
    NOT_COMPARABLE = auto()  # so the earlier best is backed up, and the comparison starts again


def judge(score: Score, best: Score | None, *, accepts_change: bool) -> Verdict:
    if best is None or score.is_cross_validated:
        return Verdict.BETTER
    if score.metric != best.metric:
        log.warning(
            f"The best checkpoint so far was chosen by {best.metric}. The comparison restarts with {score.metric}."
        )
        return Verdict.NOT_COMPARABLE
    is_same_set = best.val_fingerprint in (None, score.val_fingerprint) and best.val_sizes in (None, score.val_sizes)
    is_same_set = is_same_set and best.val_contents in (None, score.val_contents)
    now = score.val_images or 0
    before = best.val_images or now
    if is_same_set and before == now:
        return Verdict.BETTER if score.beats(best) else Verdict.WORSE
    change = f"This score is on {now} validation images, and the best so far on {before}"
    if not is_same_set:
        change += " of another set"
    if accepts_change or (is_same_set and now > before):
        log.warning(f"{change}, so the two are not compared. The choice of the best checkpoint restarts here.")
        return Verdict.NOT_COMPARABLE
    log.warning(
        f"{change}, so the two are not compared, and the best checkpoint stays that of epoch {best.epoch}. {ACCEPT}"
    )
    return Verdict.WORSE
