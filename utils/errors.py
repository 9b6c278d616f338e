"""Errors that end a job with one message and no traceback."""

NOT_FINITE = (
    "The model's outputs are not finite. Use --precision fp32 or bf16; if that does not help, the weights have "
    "diverged, so use an earlier checkpoint."
)
NONE_READABLE = "None of the images to evaluate could be read. List the reasons with tools.check_data."


class UserError(Exception):
    """Something that the user can mend. The text names the cause and the cure."""

    origins = ""  # of the values of the flags that it names, where the user did not type them


class DamagedFile(UserError):
    """The file could be read, and its content is not what it should be."""


class Stopped(Exception):
    """The ranks have agreed to stop, and every one of them raises this."""
