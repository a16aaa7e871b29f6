"""Turns changed files into the ops that the gate runs, each with its reason."""

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from lockstep.bench.dependents import Dependents
from lockstep.corpus import ops
from lockstep.corpus.ops import Case, CorpusOp
from lockstep.errors import UsageError, suggestion, unknown
from lockstep.settings.config_file import ConfigFile

# What a file's name may have around an op's. Any other word makes it some other file, so that a
# pass such as FoldTranspose.cpp is not taken for the op alone.
_AFFIXES = frozenset("op ops kernel kernels impl cwise cpu gpu cuda functor test".split())
_PASSES = re.compile(r"(^|/)(pass|passes|transforms?)/", re.IGNORECASE)
_HEADER = re.compile(r"\.(h\w*|cuh|inc)$")


@dataclass
class Picks:
    ops: dict[CorpusOp, list[str]] = field(default_factory=dict)
    """Every case of these runs. The values say why."""
    quick: list[str] = field(default_factory=list)
    """Why the quick set runs, if it does."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, op: CorpusOp, why: str) -> None:
        if op not in self.ops and not op.benchmark:
            self.warnings.append(f"{op.name} has no benchmark, so only its results are checked.")
        self.ops.setdefault(op, []).append(why)

    @property
    def cases(self) -> dict[CorpusOp, list[Case]]:
        quick = ops.named("quick") if self.quick else []
        sample = {op: [case for case in op.cases if case.quick] for op in quick}
        return {**sample, **{op: list(op.cases) for op in self.ops}}

    def lines(self, with_warnings: bool = True) -> list[str]:
        def first(reasons: Sequence[str]) -> str:
            return reasons[0] + (f" (and {len(reasons) - 1} more)" if reasons[1:] else "")

        lines = [f"Picked {op.name}: {first(reasons)}" for op, reasons in self.ops.items()]
        lines += [f"Picked the quick set: {first(self.quick)}"] if self.quick else []
        return lines + self.notes + [f"Warning: {text}" for text in self.warnings if with_warnings]


@dataclass(frozen=True)
class Rules:
    """`[gate]` in lockstep.toml."""

    map: Mapping[str, Sequence[str]]
    skip: Sequence[str]

    @classmethod
    def read(cls, config: ConfigFile) -> "Rules":
        table, origin = config.tables["gate"], f"{config.path}: [gate]"

        def texts(value: Any, key: str) -> list[str]:
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, str) for item in items):
                raise UsageError(f"{origin} {key}: Expected a list of text, not {value!r}.")
            return items

        for key in table.keys() - {"map", "skip"}:
            raise UsageError(f"{origin}: {unknown('key', key, ('map', 'skip'))}")
        mapped = table.get("map", {})
        if not isinstance(mapped, dict) or any(isinstance(v, dict) for v in mapped.values()):
            raise UsageError(f'{origin} map: write each file in quotes: "gemm.cc" = ["matmul"]')
        names = {pattern: texts(value, f"map.{pattern}") for pattern, value in mapped.items()}
        return cls(names, texts(table.get("skip", []), "skip"))

    def skips(self, file: str) -> bool:
        return any(_matches(file, pattern) for pattern in self.skip)

    def ops_of(self, file: str) -> list[str]:
        mapped = [names for pattern, names in self.map.items() if _matches(file, pattern)]
        if mapped:
            return [name for names in mapped for name in names]
        stem = PurePosixPath(file).name.partition(".")[0]
        words = re.split(r"[_-]+|(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", stem)
        op = ops.find("".join(word for word in words if word.lower() not in _AFFIXES))
        return [op.name] if op and not _PASSES.search(file) else []


def _matches(file: str, pattern: str) -> bool:
    """The whole path, a folder that it is in, or the end of it. `*` crosses folders."""
    pattern = pattern.removeprefix("./").removeprefix("**/").strip("/")
    shapes = pattern, f"{pattern}/*", f"*/{pattern}"
    return any(fnmatch.fnmatchcase(file, shape) for shape in shapes)


def pick_for_changes(changed: Sequence[str], root: Path, rules: Rules, picks: Picks) -> None:
    kept = [file for file in changed if not rules.skips(file)]
    if skipped := sorted(set(changed) - set(kept)):
        picks.notes.append(f"On the skip list: {_some(skipped)}")
    if gone := [file for file in kept if not os.path.lexists(root / file)]:
        picks.notes.append(f"Not in {root}, so taken as deleted: {_some(gone)}")
    if kept:
        dependents = Dependents(root, kept)
        for file in kept:
            chains = [chain for chain in dependents.chains(file) if not rules.skips(chain[-1])]
            _pick_for_file(file, chains, rules, picks)
    if not (picks.ops or picks.quick):
        what = "every changed file is on the skip list" if changed else "no file has changed"
        picks.quick.append(f"{what}, and the gate never passes by running nothing")


def _pick_for_file(file: str, chains: Sequence[Sequence[str]], rules: Rules, picks: Picks) -> None:
    covered = False
    others: list[str] = []
    for chain in chains:
        why = ", which is used by ".join([f"{file} changed", *chain[1:]])
        if not (names := rules.ops_of(chain[-1])) and not _HEADER.search(chain[-1]):
            others += chain[1:][-1:]
        for name in names:
            if op := ops.find(name):
                picks.add(op, why)
                covered = True
            else:
                near = suggestion(name, ops.all_ops())
                text = f"{name} has no benchmark, and is not in the corpus.{near}"
                picks.warnings += [text] * (text not in picks.warnings)
    if not covered:
        picks.quick.append(f"{file} changed, and maps to no op of the corpus")
    elif others:
        picks.warnings.append(
            f"{file} is also used by {_some(others)}, for which no op is picked. "
            "To cover that, add --ops=quick."
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
