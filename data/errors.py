"""What can be wrong with a user's data."""

from selfsight.utils.errors import UserError


class DataChanged(UserError):
    """The listing no longer fits the files."""


class NoTargets(UserError):
    """No image has one."""


class UnreadableImage(UserError):
    """One file gives no image."""


class WrongFormat(UnreadableImage):
    """The file is sound, but --img_dim or --value_range does not fit it."""
