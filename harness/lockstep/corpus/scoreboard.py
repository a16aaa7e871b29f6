"""The op-by-backend scoreboard, as Markdown. The known failures are strict, so they make it."""

import itertools
from collections import Counter
from collections.abc import Sequence

from lockstep.backends.registry import BUILT_IN, TF
from lockstep.corpus import known
from lockstep.corpus.ops import Case, all_cases, all_ops

BACKENDS = [name for name in BUILT_IN if name != TF]

_HEADER = """\
# Op scoreboard

`lockstep ops --scoreboard` writes this page from the [op corpus](ops.md) and its known failures,
for the versions in `constraints.txt`, on an x86-64 CPU and with Vulkan on lavapipe. Each entry
gives the cases that agree with TensorFlow, and then the others:

- **unsupported:** the backend refuses it, and says so;
- **bug:** a wrong result or a crash, against the op's documentation. See [backend bugs](bugs.md);
- **unspecified:** the results differ, but the documentation allows either.
"""


def _entry(cases: Sequence[Case], backend: str) -> str:
    failing = (known.by_case().get(case.name, {}).get(backend) for case in cases)
    kinds = Counter(entry.kind for entry in failing if entry)
    others = [
        f"**{kinds[kind]} {kind}**" if kind == known.BUG else f"{kinds[kind]} {kind}"
        for kind in known.KINDS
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
