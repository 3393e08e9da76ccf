"""Parses the numbers on a command line."""

import argparse
import math
import re
from contextlib import suppress

_MAGNITUDES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
# Above these limits, the floats in a prediction would overflow.
_MAX_PARAMETERS = 10**15
_MAX_NUMBER = 1e9


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, with a decimal point and no unit, not {text!r}")
    if not 1 / _MAX_NUMBER <= value <= _MAX_NUMBER:
        raise argparse.ArgumentTypeError(f"expected a number from {1 / _MAX_NUMBER:g} to {_MAX_NUMBER:g}, not {text!r}")
    return value


def not_negative(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+\.?0*", text) else positive(text)


def whole(limit: int, text: str) -> int:
    with suppress(ValueError):
        if int(text) <= limit:
            return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of at most {limit:,}, not {text!r}")


def parameter_count(text: str) -> int:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?) ?([kmbt]?)", text.strip().lower())
    count = round(min(float(match[1]) * _MAGNITUDES[match[2]], 2 * _MAX_PARAMETERS)) if match else 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"expected a count such as 3200000, 3.2M or 7B, not {text!r}")
    if count > _MAX_PARAMETERS:
        raise argparse.ArgumentTypeError(f"expected a count of at most 1000T, not {text!r}")
    return count
