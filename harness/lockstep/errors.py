"""The exceptions that users see, and the wording that they share."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar


class LockstepError(Exception):
    """An error whose message is complete: it names the cause and the fix."""

    comparison: Any = None
    """The `Comparison` that failed, if the error comes from one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A comparison needs this process's workers, so it does not go to another process."""
        return type(self), self.args, {k: v for k, v in vars(self).items() if k != "comparison"}


class UsageError(LockstepError, ValueError):
    """Bad input from the user: a flag, a file, a name or an argument."""

    observers: ClassVar[list[Callable[[BaseException], None]]] = []
    """Each is told of every new one, so that none is lost on a thread."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for observe in self.observers:
            observe(self)


class UnknownNameError(UsageError, AttributeError):
    """A module, backend or function that does not exist was asked for as an attribute."""


class UnavailableError(UsageError):
    """A backend that the work needs cannot run now, as when its device is gone."""

    backend = ""
    failure: Any = None

    @classmethod
    def of(cls, backend: str, failure: Any) -> "UnavailableError":
        error = cls(f"{backend} is unavailable: {failure.summary}")
        error.backend, error.failure = backend, failure
        return error


class BackendError(LockstepError):
    """A backend, or the reference, produced no result.

    This is not an `AssertionError`, so a test that expects a mismatch cannot swallow a crash.
    """


class MismatchError(LockstepError, AssertionError):
    """A backend's result disagrees with the reference's."""


class VerdictError(LockstepError, AssertionError):
    """No backend disagreed, yet a pass would mislead: a stale marker, or nothing compared."""


class UndecidedError(VerdictError):
    """No backend failed, but one could not be judged. The message says what would settle it."""


def chained(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that it was raised from, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name[:200], list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a misspelt name, with the nearest real one."""
    name, choices = str(name), list(dict.fromkeys(known))
    text = f"Unknown {kind} {name[:200]!r}.{suggestion(name, choices)}"
    if not choices:
        return f"{text} There are none to choose from."
    more = ", ..." if len(choices) > 24 else "."
    return f"{text} Choose from: {', '.join(choices[:24])}{more}"


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """The first line of an error's text that says anything, cut to fit a message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    line = lines[0] if lines else type(error).__name__
    return line if len(line) <= limit else line[: limit - 3] + "..."
