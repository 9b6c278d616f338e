"""The types of flags: each turns a word into a value, or says what it wanted."""

import argparse
import json
import math
import os
from collections.abc import Callable
from typing import Any


def path(text: str) -> str | None:
    """Job scripts write an empty string or `None` for a path that they do not give."""
    return None if text.strip().lower() in ("", "none") else os.path.expanduser(text)


def number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        value = float(text) if is_number(text) else math.nan
        if not math.isfinite(value) or (kind is int and not value.is_integer()) or not accepts(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return int(text) if kind is int and text.isdecimal() else kind(value)

    return convert


integer = number(int, "a whole number", lambda value: True)
count = number(int, "a whole number of 0 or more", lambda value: value >= 0)
positive_count = number(int, "a whole number of 1 or more", lambda value: value >= 1)
real = number(float, "a number", lambda value: True)
amount = number(float, "a number of 0 or more", lambda value: value >= 0)
positive = number(float, "a number above 0", lambda value: value > 0)
fraction = number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
positive_fraction = number(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
below_one = number(float, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)


def up_to(most: int, *, least: int = 1) -> Callable[[str], int]:
    """For a count that sizes memory or time. The limit is far above real use, and catches a slip at once."""

    def convert(text: str) -> int:
        value = (positive_count if least else count)(text)
        if value > most:
            raise argparse.ArgumentTypeError(f"{text.strip()[:30]!r} is above the limit of {most:,}")
        return value

    return convert


def count_or_all(text: str) -> int | str:
    convert = number(int, "a whole number of 1 or more, or all", lambda value: value >= 1)
    return "all" if text.strip().lower() == "all" else convert(text)


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def json_object(text: str) -> str:
    try:
        return json.dumps(dict(json.loads(text)), sort_keys=True)
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object, such as {{"act_layer": "silu"}}') from None


def model_name(text: str) -> str:
    """MoCo v3's own names for its ViTs, which timm does not have."""
    return f"moco_{text}" if text in ("vit_small", "vit_base", "vit_conv_small", "vit_conv_base") else text


def optimizer_name(text: str) -> str:
    return "adamw" if text.lower() == "adam" else text.lower()


def time_zone(text: str) -> str:
    import pytz

    try:
        return str(pytz.timezone(text))
    except pytz.UnknownTimeZoneError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time zone; write one such as Europe/Paris or UTC"
        ) from None
