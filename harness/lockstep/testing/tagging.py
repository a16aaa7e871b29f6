"""Tags on test methods and classes. A pytest mark counts as a tag too."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep.settings import options
from lockstep.suite.jobs import DISTRIBUTED, SLOW

Target = TypeVar("Target")

_TAGS = "_lockstep_tags"


def attach(target: Any, attribute: str, *items: object) -> None:
    # absl's parameterized decorators hide the method in an iterable.
    holder = target if isinstance(target, type) else getattr(target, "_test_method", target)
    setattr(holder, attribute, (*getattr(holder, attribute, ()), *items))


def tags(*names: str) -> Callable[[Target], Target]:
    """Tags a test, or each test in a class, for `--test_tag_filters` and for pytest's `-m`."""
    checked = [options.tag(name) for name in names]

    def decorate(target: Target) -> Target:
        attach(target, _TAGS, *checked)
        return target

    return decorate


def slow(target: Target) -> Target:
    """`lockstep test` runs it only with `--full_tests`."""
    return tags(SLOW)(target)


def distributed(target: Target) -> Target:
    """`lockstep test` runs it only with `--run_distributed_tests`, alone in a fresh process."""
    return tags(DISTRIBUTED)(target)


def own_tags(*holders: object) -> set[str]:
    return {tag for holder in holders for tag in getattr(holder, _TAGS, ())}


def tags_of(test: object) -> set[str]:
    method = getattr(test, getattr(test, "_testMethodName", ""), None)
    holders = [sys.modules.get(type(test).__module__), *type(test).__mro__, method]
    found = own_tags(*holders)
    for holder in holders:
        marks = getattr(holder, "pytestmark", ())
        found.update(mark.name for mark in (marks if isinstance(marks, list | tuple) else [marks]))
    return found
