"""What can be wrong with a user's data."""


class DataError(Exception):
    """The text names the cause and the cure."""

    user_facing = True  # printed without a traceback


class DataChanged(DataError):
    """The listing no longer fits the files."""


class UnreadableImage(DataError):
    """One file gives no image."""


class WrongFormat(UnreadableImage):
    """The file is sound, but --img_dim or --value_range does not fit it."""
