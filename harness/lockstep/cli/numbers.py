"""Flags that take a number within bounds."""

import argparse
from collections.abc import Callable


def number(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return kind(text)  # type: ignore[no-any-return]

    return number
