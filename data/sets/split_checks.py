"""Warnings about labels that would mislead a score."""

from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.log import log

MAY_MEAN_UNKNOWN = ("na", "n/a", "#n/a", "<na>", "nan", "null", "#ref!", "#value!", "?", "-")


def warn_about_classes_for_unknown(images: ImageSet) -> None:
    """Only a warning, since NA may be North America."""
    if _is_table(images) and (names := [name for name in images.classes if name.lower() in MAY_MEAN_UNKNOWN]):
        log.warning(
            f"These labels are taken for classes: {', '.join(names)}. Where a label is unknown, leave it blank."
        )


def _is_table(images: ImageSet) -> bool:
    return images.has_files and not images.index.tables.folders
