"""The corpus's known failures, proposals for new ones, and the scoreboard that counts them."""

import fnmatch
import functools
import itertools
import json
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lockstep.backends.registry import BUILT_IN, TF
from lockstep.corpus.ops import Case, all_cases, all_ops, read_data
from lockstep.errors import first_line
from lockstep.outcome import Stage
from lockstep.record.results import Cell, Results, Status

FILE_NAME = "known_failures.toml"

UNEXPLAINED = "It gives other values. Check them against the op's documentation."

UNSUPPORTED, BUG, UNSPECIFIED = KINDS = "unsupported", "bug", "unspecified"
NOT_COMPARED = "not compared"


@dataclass(frozen=True)
class Known:
    backends: list[str]
    stage: str
    kind: str
    reason: str
    cases: list[str]
    """Names, or patterns with `*`."""
    depends_on_hardware: bool = False


@functools.cache
def entries() -> list[Known]:
    return [Known(**entry) for entry in read_data(FILE_NAME).get("failure", ())]


@functools.cache
def by_case() -> Mapping[str, Mapping[str, Known]]:
    """For a case's name, the entry of each backend that fails it."""
    names: dict[str, list[str]] = {}
    for case in all_cases():
        names.setdefault(case.op.name, []).append(case.name)
    found: dict[str, dict[str, Known]] = {}
    for entry in entries():
        for pattern in entry.cases:
            for name in fnmatch.filter(names.get(pattern.partition("/")[0], ()), pattern):
                found.setdefault(name, {}).update(dict.fromkeys(entry.backends, entry))
    return found


def shorten(cases: Collection[Case]) -> list[str]:
    """Their names, with a pattern for all the cases of an op, or of one of its dtypes."""
    patterns = []
    for case in sorted(cases, key=lambda case: case.name):
        alike = [other for other in case.op.cases if other.dtype == case.dtype]
        if all(other in cases for other in case.op.cases):
            patterns.append(f"{case.op.name}/*")
        elif all(other in cases for other in alike):
            patterns.append(f"{case.op.name}/{case.dtype}/*")
        else:
            patterns.append(case.name)
    return list(dict.fromkeys(patterns))


def to_toml(entry: Known) -> str:
    fields = {
        name: json.dumps(value, ensure_ascii=False) for name, value in vars(entry).items() if value
    }
    if len(fields["cases"]) > 90:
        lines = textwrap.wrap(f"{fields['cases'][1:-1]},", 98, break_on_hyphens=False)
        fields["cases"] = "".join(["[\n", *(f"  {line}\n" for line in lines), "]"])
    return "".join(["[[failure]]\n", *(f"{name} = {text}\n" for name, text in fields.items())])


def _reason(cell: Cell) -> str:
    """The backend's own first error, without what differs from case to case."""
    if cell.stage == Stage.MISMATCH:
        return UNEXPLAINED
    text = re.split(r": %| %\w+ = |: \"|; see ", cell.error or f"It fails at {cell.stage}.")[0]
    text = re.sub(r"'tf\.\w+' op is neither a custom op nor a flex op\. ", "", text)
    return re.sub(r"\b\d+x|<\d+x|lockstep\d+_\w+", "", text)[:160]


def propose(results: Results) -> str:
    """Entries for the failures in a run of the corpus, and a comment on each stale one.

    An undecided case gets a comment too, as no entry can expect it.
    """
    cases = {case.method: case for case in all_cases()}
    failed: dict[tuple[Case, str, str], list[str]] = {}
    comments = [
        f"# {cases[name].name} on {cell.backend} is undecided: {first_line(cell.error or '?')}\n"
        for cell in results.with_status(Status.UNDECIDED)
        if (name := cell.test.rpartition(".")[2]) in cases
    ]
    for cell in results.with_status(Status.FAILED):
        if not (case := cases.get(cell.test.rpartition(".")[2])):
            continue
        if cell.stage in ("unexpected pass", "error", "unavailable"):
            comments.append(f"# {case.name} on {cell.backend}: {cell.stage}\n")
            continue
        if known := by_case().get(case.name, {}).get(cell.backend):
            comments.append(f"# {case.name} on {cell.backend} no longer fails at {known.stage}\n")
        failed.setdefault((case, cell.stage, _reason(cell)), []).append(cell.backend)
    groups: dict[tuple[tuple[str, ...], str, str, str], set[Case]] = {}
    for (case, stage, reason), backends in failed.items():
        # Each wrong result needs its own look at the op's documentation.
        apart = "" if stage in ("import", "compile") else case.op.name
        groups.setdefault((tuple(backends), stage, reason, apart), set()).add(case)
    proposed = [
        Known(list(backends), stage, BUG if apart else UNSUPPORTED, reason, shorten(own))
        for (backends, stage, reason, apart), own in sorted(groups.items(), key=lambda i: i[0])
    ]
    return "\n".join(filter(None, ["".join(comments), *map(to_toml, proposed)]))


BACKENDS = [
    name for name in BUILT_IN if name not in (TF, "jax", "openvino", "inductor", "executorch")
]
"""The corpus is of TensorFlow's ops, which the other backends cannot run."""

_HEADER = """\
# Op scoreboard

`lockstep ops --scoreboard` writes this page from the [op corpus](../contributing/ops.md) and its
known failures, for the versions in `constraints.txt`, on an x86-64 CPU, with Vulkan on lavapipe and
[arm64 under QEMU](../guides/devices.md#arm-under-qemu). Each entry gives the cases that agree with
TensorFlow, and then the others:

- **unsupported:** the backend refuses it, and says so;
- **bug:** a wrong result or a crash, against the op's documentation. See [backend bugs](bugs.md);
- **unspecified:** the results differ, but the documentation allows either;
- **not compared:** TensorFlow itself gives no result.
"""


def _entry(cases: Sequence[Case], backend: str) -> str:
    failing = [by_case().get(case.name, {}) for case in cases]
    kinds = Counter(own[backend].kind for own in failing if backend in own)
    kinds[NOT_COMPARED] = sum(TF in own and backend not in own for own in failing)
    others = [
        f"**{kinds[kind]} {kind}**" if kind == BUG else f"{kinds[kind]} {kind}"
        for kind in (*KINDS, NOT_COMPARED)
        if kinds[kind]
    ]
    return ", ".join([f"{len(cases) - kinds.total()}/{len(cases)}", *others])


def _table(title: str, rows: Sequence[tuple[str, Sequence[Case]]]) -> str:
    lines = [[title, *BACKENDS], ["---"] * (len(BACKENDS) + 1)]
    lines += [[name, *(_entry(cases, backend) for backend in BACKENDS)] for name, cases in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_markdown() -> str:
    groups = {g: list(own) for g, own in itertools.groupby(all_ops().values(), lambda op: op.group)}
    totals = [(f"All {len(all_ops())} ops", all_cases())]
    totals += [(name, [case for op in own for case in op.cases]) for name, own in groups.items()]
    parts = [_HEADER, _table("Group", totals)]
    for name, own in groups.items():
        rows = [(f"`{op.name}`", op.cases) for op in sorted(own, key=lambda op: op.name)]
        parts += [f"## {name[0].upper()}{name[1:]}\n", _table("Op", rows)]
    return "\n".join(parts)
