"""Finds the smallest changes of a backend's options that make a fault go, or come."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.backends.registry import BackendSpec, family_of
from lockstep.bisection.phases import IreeCompile, where_it_enters
from lockstep.bisection.trials import Answer, RecordedFailure, Trial
from lockstep.diagnose.locate import shrink
from lockstep.errors import UndecidedError, UsageError

FLAGS = "iree_compile_flags"

# IREE's switches that change the code which it makes. Any release's --help gives their names.
_SHARED = (
    "opt|global-opt|dispatch-creation|flow|stream|scheduling|input-promote|hal|vm|"
    "codegen(?!-llvmgpu)"
)
_OF_TARGET = {"iree_llvmcpu": "llvmcpu", "iree_interpreter": "vmvx", "iree_vulkan": "spirv|vulkan"}
_NO_WORKAROUND = re.compile(
    "dump|print|trace|debug|list|export|instrument|keep|link|warn|annotate|verify|tun|-emit-|"
    "c-module|bytecode|scalable|arm-sme|riscv|extension|affinity|replicate|fail-on"
)
_WITH_VALUES = (
    *(f"--iree-opt-level=O{level}" for level in range(4)),
    *(f"--iree-llvmcpu-mlir-opt-level=O{level}" for level in (0, 2)),
    *(f"--iree-llvmcpu-enable-ukernels={which}" for which in ("none", "all")),
    "--iree-llvmcpu-target-cpu=generic",
    "--iree-stream-partitioning-favor=debug",
    "--iree-flow-inline-constants-max-byte-length=0",
)


@dataclass(frozen=True)
class Change:
    """One option set, one flag added, or one of the user's flags taken out."""

    option: str
    value: Any
    removes: bool = False

    def __str__(self) -> str:
        if self.option == FLAGS:
            return f"without {shlex.quote(self.value)}" if self.removes else str(self.value)
        is_switch = isinstance(self.value, bool)
        return f"{self.option}={str(self.value).lower() if is_switch else self.value}"


def _flags_of(spec: BackendSpec) -> list[str]:
    """With each value joined to its flag, so that one word is one flag."""
    joined: list[str] = []
    for word in {**spec.shared, **spec.options}.get(FLAGS, ()):
        if joined and joined[-1].startswith("-") and "=" not in joined[-1] and word[:1] not in "-@":
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def changed(spec: BackendSpec, changes: Sequence[Change]) -> BackendSpec:
    options, flags = {}, _flags_of(spec)
    for change in changes:
        if change.option != FLAGS:
            options[change.option] = change.value
            continue
        name = change.value.partition("=")[0]
        flags = [flag for flag in flags if flag.partition("=")[0] != name]
        options[FLAGS] = flags = flags + [change.value] * (not change.removes)
    return spec.with_options(**options)


def _iree_changes(help_text: str, built_in: str) -> list[Change]:
    own = f"{_SHARED}|{_OF_TARGET[built_in]}"
    known = re.findall(rf"^ +(--iree-(?:{own})-[\w-]+)(=?)", help_text, re.MULTILINE)
    switches = [name for name, value in known if not value and not _NO_WORKAROUND.search(name)]
    flags = [flag for flag in _WITH_VALUES if (flag.partition("=")[0], "=") in known]
    flags += [f"{name}={value}" for name in switches for value in ("true", "false")]
    return [Change(FLAGS, flag) for flag in flags]


@dataclass
class _Search:
    failure: RecordedFailure
    progress: Callable[..., None]
    trials: dict[tuple[Change, ...], Trial] = field(default_factory=dict)

    def trial(self, changes: Sequence[Change]) -> Trial:
        if (key := tuple(changes)) not in self.trials:
            self.trials[key] = self.failure.test(changed(self.failure.spec, changes))
        return self.trials[key]

    def smallest(self, candidates: Sequence[Change], wanted: Answer) -> list[list[Change]]:
        """Every single change that gives this answer. Failing that, one set that has no spare."""
        for done, change in enumerate(candidates):
            text = f"trying {change} ({done + 1} of {len(candidates)})"
            self.progress(text, done, len(candidates), in_logs=not done % 20)
            self.trial([change])
        if singles := [[c] for c in candidates if self.trial([c]).answer is wanted]:
            return singles
        usable = [c for c in candidates if self.trial([c]).answer is not Answer.SKIPPED]
        groups = [
            [c for c in usable if c.removes],
            [c for c in usable if c.removes or c.option != FLAGS],
        ]
        groups += [[c for c in usable if str(c).endswith(value)] for value in ("=false", "=true")]
        for group in (group for group in groups if len(group) > 1):
            self.progress(f"trying {len(group)} changes together")
            if self.trial(group).answer is wanted:
                return [shrink([], group, lambda changes: self.trial(changes).answer is wanted)]
        return []


def search(failure: RecordedFailure, progress: Callable[..., None]) -> dict[str, Any]:
    spec, runners = failure.spec, failure.recorded.runners
    if problem := runners[spec.name].problem_starting():
        raise UsageError(f"{spec.name} cannot start: {problem.summary}")
    ready, found = runners[spec.name].ready, _Search(failure, progress)
    assert ready
    if (start := found.trial([])).is_undecided:
        raise UndecidedError(f"With its own options, {spec.name} is {start.why}")
    if start.answer is Answer.SKIPPED:
        raise UsageError(f"{spec.name} now fails in another way than the bundle has. {start.why}")
    fails = start.answer is Answer.BAD
    candidates = [Change(FLAGS, flag, removes=True) for flag in _flags_of(spec)]
    candidates += _of_variations(ready.variations)
    if compiler := IreeCompile.of(failure, spec):
        candidates += _iree_changes(compiler.help_text(), family_of(ready.built_in))
    sets = found.smallest(list(dict.fromkeys(candidates)), Answer.GOOD if fails else Answer.BAD)
    # Of the two builds that differ by the first such change, one has the fault and one has not.
    other = changed(spec, sets[0]) if sets else None
    bad, good = (spec, other) if fails else (other, spec)
    facts = where_it_enters(failure, bad, good, progress) if bad else {"text": []}
    names = [[*map(str, changes)] for changes in sets]
    if names:
        verb = "goes" if fails else "is not there with these options, and comes"
        text = [
            f"The fault {verb} with {'any one of these changes' if names[1:] else 'this change'}:"
        ]
        text += [f"  {' and '.join(changes)}" for changes in names]
    else:
        verb = (
            "makes the fault go" if fails else "makes the fault come, and it is gone without them"
        )
        text = [f"None of {len(candidates)} changes of options {verb}."]
    if unjudged := sum(trial.is_undecided for trial in found.trials.values()):
        text.append(f"Undecided, and so counted as neither good nor bad: {unjudged} of the tries.")
    return {
        "status": "fails" if fails else "gone",
        "workarounds" if fails else "triggers": names,
        "triggers" if fails else "workarounds": [],
        "changes_tried": len(candidates),
        **facts,
        "text": [*text, *facts["text"]],
    }


def _of_variations(variations: Sequence[Mapping[str, Any]]) -> list[Change]:
    return [
        Change(key, value)
        for own in variations
        for key, value in own.items()
        if key != FLAGS and not isinstance(value, list | dict)
    ]
