"""How much memory a run has left: under its stated limit, in its container, and on the machine."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from lockstep import console, store

SPARE_BYTES = 256 << 20
"""Of the machine's or the container's memory, this much is left for the system."""

_GROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For each version of cgroups: its folder, two of its files, and what its statistics start with."""


def free_in_containers(
    groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """For each cgroup that this process is in, and that has a limit. Cached files count as free."""
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not (names := _GROUP_FILES.get("memory" if "memory" in controllers else controllers)):
            continue
        for own in (Path(path), *Path(path).parents):
            folder = root / names[0] / own.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # Such as the limit `max`.
                limit, used = (int((folder / name).read_text()) for name in names[1:3])
                facts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield (
                    limit
                    - used
                    + sum(int(facts[f"{names[3]}{kind}_file"]) for kind in ("active", "inactive"))
                )


def held_by(pid: int, with_children: bool = True) -> int:
    """The memory that no file backs. What a worker shares with its fork server counts too."""
    total = 0
    with contextlib.suppress(psutil.Error):
        first = psutil.Process(pid)
        for process in (first, *(first.children(recursive=True) if with_children else ())):
            with contextlib.suppress(psutil.Error):
                total += (own := process.memory_info()).rss - own.shared
    return total


@dataclass(frozen=True)
class Room:
    free: int
    """It is negative past the limit."""
    used: int
    is_stated: bool

    def refusal(self, what: str, more: float) -> str:
        limit = "--memory_limit is" if self.is_stated else "this machine has room for"
        advice = (
            "Raise that"
            if self.is_stated
            else "Free some memory, or state a --memory_limit to try anyway"
        )
        return (
            f"{what} needs about {console.size(int(self.used + more))} of memory, and {limit} "
            f"{console.size(self.used + self.free)}. {advice}."
        )


def installed() -> int:
    return int(psutil.virtual_memory().total)


def free_on_machine(swap: int = 0) -> int:
    return int(min([psutil.virtual_memory().available + swap, *free_in_containers()])) - SPARE_BYTES


def is_running_out() -> bool:
    """Swap makes a run slow, and so is not planned with. But it keeps the run alive."""
    if free_on_machine() >= 0:
        return False
    with warnings.catch_warnings(action="ignore"):  # Of statistics that are not needed here.
        return free_on_machine(psutil.swap_memory().free) < 0


def room(limit: float | None, workers: Iterable[int]) -> Room:
    """A run uses what this process and its workers hold, and one copy of the weights."""
    used = held_by(os.getpid(), False) + sum(map(held_by, workers)) + store.weight_bytes()
    return Room(int(limit - used) if limit else free_on_machine(), used, bool(limit))
