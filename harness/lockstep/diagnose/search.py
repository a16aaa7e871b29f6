"""Finds a smallest failing set in few tests. It knows nothing of graphs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Fails = Callable[[Sequence[Item]], bool]


def _boundary(passing: int, failing: int, fails_at: Callable[[int], bool]) -> int:
    """A count that fails while the one below it passes.

    Failure need not be monotonic: bisection still ends at such a pair, if not at the first.
    """
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails_at(middle) else (middle, failing)
    return failing


def last_of_failing_prefix(items: Sequence[Item], fails: Fails[Item]) -> int:
    """The index of an item whose addition makes a prefix fail. All the items together must."""
    return _boundary(0, len(items), lambda count: fails(items[:count])) - 1


def shrink(kept: Sequence[Item], others: Sequence[Item], fails: Fails[Item]) -> list[Item]:
    """Adds to `kept` as few of `others` as it takes to fail. All of them together must.

    Invariant: `kept` with the remaining `others` fails. Each pass finds the farthest item still
    needed by doubling and then bisecting, so k needed items cost about k * log(n) tests, and far
    fewer if the likeliest come first.
    """
    kept = list(kept)
    while others and not fails(kept):

        def fails_with(count: int, others: Sequence[Item] = others) -> bool:
            return fails([*kept, *others[:count]])

        low, high = 0, 1
        while high < len(others) and not fails_with(high):
            low, high = high, min(2 * high, len(others))
        count = _boundary(low, high, fails_with)
        kept.append(others[count - 1])
        others = others[: count - 1]
    return kept
