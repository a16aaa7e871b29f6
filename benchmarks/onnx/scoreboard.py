"""Reduces the wrong results that `node_tests.py` left in a folder, and prints their scoreboard.

python benchmarks/onnx/scoreboard.py FOLDER >docs/evidence/onnx-scoreboard.md
"""

import collections
import contextlib
import io
import re
import sys
from pathlib import Path

import node_tests
import onnx

from lockstep.cli.main import main as lockstep

BACKENDS = "onnxruntime", "openvino", "iree_llvmcpu", "iree_interpreter", "iree_vulkan"

INTRODUCTION = """# ONNX scoreboard

[`scoreboard.py`](../../benchmarks/onnx/scoreboard.py) writes this page from
[ONNX's node tests](onnx.md#verdicts-on-the-same-tests), for the versions in `constraints.txt`.
An op's tests include those of its expansion into simpler ops. Each entry gives the tests whose
result is within their own tolerance, and then the others:

- **unsupported:** the backend refuses it, or Lockstep cannot pass its types;
- **wrong:** the result is outside the tolerance, and more than rounding explains;
- **crash:** the backend crashes or hangs;
- **imprecise:** the result is outside the tolerance, and rounding explains that;
- **not compared:** the result is random or could not be judged, or Lockstep refuses the file.
"""


def kind_of(row):
    if row["right"]:
        return ""
    names = {"refused": "unsupported", "failed": "wrong", "crashed": "crash", "passed": "imprecise"}
    return names.get(row["verdict"], "not compared")


def entry(rows):
    counts = collections.Counter(map(kind_of, rows))
    kinds = "unsupported", "wrong", "crash", "imprecise", "not compared"
    others = (f"{counts[k]} {k}" for k in kinds if counts[k])
    marked = (f"**{own}**" if own.endswith(("wrong", "crash")) else own for own in others)
    return ", ".join([f"{counts['']}/{len(rows)}", *marked])


def reduced(bundle):
    """The ops and the inputs that `lockstep reduce` leaves."""
    if not (bundle / "reduced").exists():
        with contextlib.redirect_stdout(io.StringIO()):
            lockstep(["reduce", str(bundle), "--time_budget=3", "--backend_timeout=15"])
    if not (file := bundle / "reduced" / "reduced.onnx").exists():
        return "not reduced", ""
    graph = onnx.load(file).graph
    ops = [node.op_type for node in graph.node if node.op_type != "Constant"]
    types = (onnx.helper.printable_type(value.type).lower() for value in graph.input[:1])
    return ", ".join(ops) if len(ops) <= 4 else f"{len(ops)} ops", "".join(types)


def symptom(row):
    if found := re.search(r"has the wrong \w+: \S+|SIG\w+|No answer", row["message"]):
        return found[0].removeprefix("has the ")
    found = re.search(r"^ +\[[\d, ]*\] +(\S+) +(\S+)", row["message"], re.MULTILINE)
    return f"{found[2]} for {found[1]}" if found else ""


def main():
    folder, cases = Path(sys.argv[1]), {case.name: case for case in node_tests.all_cases()}
    results = {name: node_tests.rows_of(folder / f"{name}.jsonl") for name in BACKENDS}
    tests = collections.defaultdict(list)
    for name in cases:
        plain = cases.get(name.partition("_expanded")[0], cases[name])
        tests[plain.model.graph.node[-1].op_type].append(name)
    print(INTRODUCTION, f"| Op | {' | '.join(BACKENDS)} |", "|---" * 6 + "|", sep="\n")
    for op, names in [(f"All {len(tests)} ops", list(cases)), *sorted(tests.items())]:
        print(f"| {op} |", *(f"{entry([own[n] for n in names])} |" for own in results.values()))
    for backend, rows in results.items():
        print(f"\n## Wrong results and crashes on `{backend}`\n")
        print("| Reduced to | Its first input | The first test gives | Tests |\n|---|---|---|---|")
        groups = collections.defaultdict(list)
        for name in (name for name, row in rows.items() if kind_of(row) in ("wrong", "crash")):
            ops, taken = reduced(folder / "bundles" / f"{name}-{backend}")
            groups[ops, rows[name]["verdict"]].append((name, taken))
        for (ops, _), ((first, taken), *others) in sorted(groups.items()):
            named = f"`{first.removeprefix('test_')}`" + f" and {len(others)} more" * bool(others)
            print(f"| {ops} | {taken} | {symptom(rows[first])} | {named} |")


if __name__ == "__main__":
    main()
