"""Which tests a run wants, by their tags and names, and which backends one job covers."""

import dataclasses
import fnmatch
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from lockstep.errors import UsageError
from lockstep.settings import options

SLOW = "slow"
DISTRIBUTED = "distributed"

_NEEDS_FULL = "slow, so it needs --full_tests"


@dataclass(frozen=True)
class Policy:
    needs: tuple[tuple[str, ...], ...] = ()
    """A test must have one tag of each group."""
    refuses: tuple[tuple[str, str], ...] = ()
    """Each tag that leaves a test out, and the reason to give."""
    patterns: tuple[str, ...] = ()

    @classmethod
    def of_flags(cls, distributed: bool, tag_filters: str, test_filter: str) -> "Policy":
        words = options.words(tag_filters)
        wanted = tuple(word.removeprefix("+") for word in words if not word.startswith("-"))
        refuses = {w[1:]: f"--test_tag_filters has {w}" for w in words if w.startswith("-")}
        if SLOW not in wanted:
            refuses.setdefault(SLOW, _NEEDS_FULL)
        if not distributed:
            refuses.setdefault(DISTRIBUTED, "distributed, so it needs --run_distributed_tests")
        try:
            patterns = [
                part for word in shlex.split(test_filter) for part in word.split(",") if part
            ]
        except ValueError as error:
            raise UsageError(f"--test_filter: {error}. Quote it as in a shell.") from None
        needs = [wanted, (DISTRIBUTED,) if distributed else ()]
        return cls(tuple(filter(None, needs)), tuple(refuses.items()), tuple(patterns))

    @property
    def takes_slow_tests(self) -> bool:
        return all(tag != SLOW for tag, _ in self.refuses)

    def with_slow_tests(self) -> "Policy":
        return dataclasses.replace(
            self, refuses=tuple(r for r in self.refuses if r[1] != _NEEDS_FULL)
        )

    def given(self, tags: Collection[str]) -> "Policy":
        """What is left to ask of each test in a file that has these tags."""
        needs = tuple(group for group in self.needs if not any(tag in tags for tag in group))
        return dataclasses.replace(self, needs=needs)

    def why_not(self, tags: Collection[str], possible: Iterable[str] = ()) -> str | None:
        """`possible` are tags that some of a file's tests may turn out to have."""
        for tag, reason in self.refuses:
            if tag in tags:
                return reason
        missing = self.given({*tags, *possible}).needs
        return f"not tagged {' or '.join(missing[0])}" if missing else None

    def matches(self, test: str) -> bool:
        """As unittest's `-k`: a part of `Class.method`, or a pattern with `*`."""
        return not self.patterns or any(
            pattern in name or fnmatch.fnmatchcase(name, pattern)
            for pattern in self.patterns
            for name in (f"__main__.{test}", test, test.partition(".")[2])
        )


@dataclass(frozen=True)
class Scope:
    """How a job changes the backends that its file would choose when run alone.

    The file still chooses, so a backend that planning could not foresee is compared too.
    """

    add: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None

    def covers(self, backend: str) -> bool:
        return self.only is None or backend in self.only
