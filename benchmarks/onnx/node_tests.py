"""Runs ONNX's own node tests on the reference, and on backends through Lockstep's verdict.

    python benchmarks/onnx/node_tests.py [--backends=onnxruntime] [--every=10] [--match=conv]

A result is right if it is the test's expected output, within the test's own tolerance.
"""

import argparse
import collections
import json
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import lockstep
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Block, ProgramError, Tensor
from lockstep.sources.onnx import nodes
from lockstep.sources.onnx.kernels import Present
from lockstep.sources.onnx.ops import Builder


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return nodes.to_array(value)
    if isinstance(value, list):
        return [*map(as_value, value)]
    return value if value is None else nodes.encoded(np.asarray(value))


def is_right(case, actual, expected):
    actual = actual.value if isinstance(actual, Present) else actual
    if isinstance(expected, list) or expected is None:
        is_list = isinstance(actual, list) and len(actual) == len(expected or ())
        return actual is expected or (
            is_list and all(map(is_right, [case] * len(actual), actual, expected))
        )
    actual = np.asarray(actual, object if isinstance(actual, bytes) else None)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    # ONNX's own runner allows bfloat16 two steps.
    rtol = max(case.rtol, 2**-6 * (expected.dtype.name == "bfloat16"))
    return np.allclose(
        actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True
    )


def on_reference(case):
    """Why the reference does not give the expected output, or nothing if it does."""
    graph, (inputs, expected) = case.model.graph, case.data_sets[0]
    types = {value.name: nodes.without_shape(value.type) for value in graph.input}
    builder = Builder(nodes.opsets_of(case.model), dict(types))
    try:
        results = builder.add_graph(graph)
        block = Block(list(types), builder.nodes, results)
        actual = Interpreter().call(block, [Tensor(as_value(value)) for value in inputs])
    except (nodes.Invalid, nodes.Unsupported, ProgramError) as error:
        return str(error)[:200]
    if is_right(case, [tensor.value for tensor in actual], as_value(list(expected))):
        return ""
    draws = any(op.rule.fresh for op in block.ops())
    return "It draws random numbers." if draws else "It gives another result."


def on_backends(case, backends, folder):
    """For each backend: Lockstep's verdict, whether the result is right, and any message."""
    onnx.save(case.model, path := folder / f"{case.name}.onnx")
    inputs, expected = ([*map(as_value, side)] for side in case.data_sets[0])
    try:
        result = lockstep.compare_backends(lockstep.load_model(path), *inputs, backends=backends)
    except lockstep.UsageError as error:
        return dict.fromkeys(backends, ("not opened", None, str(error)))
    found = {}
    for name in backends:
        if failure := result.failures.get(result.reference):
            found[name] = "not opened", None, failure.summary
        elif failure := result.failures.get(name):
            found[name] = (
                "crashed" if failure.stage == "crash" else "refused",
                None,
                failure.summary,
            )
        else:
            verdict = "failed" if name in result.failed else "passed"
            verdict = "undecided" if name in result.undecided else verdict
            actual = [result.outputs[name][value.name] for value in case.model.graph.output]
            right = is_right(case, actual, expected)
            found[name] = verdict, right, "" if verdict == "passed" else str(result)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", default="", help="Without any, it runs the reference.")
    parser.add_argument("--every", type=int, default=1, help="Takes only every nth test.")
    parser.add_argument("--match", default="", help="A pattern for the tests' names.")
    parser.add_argument("--json", type=Path, help="Writes each test's result here.")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if re.search(arguments.match, case.name)]
    cases, backends = cases[:: arguments.every], [*filter(None, arguments.backends.split(","))]
    if not backends:
        wrong = {case.name: why for case in cases if (why := on_reference(case))}
        print(*(f"{name}: {why}" for name, why in wrong.items()), sep="\n")
        print(f"The reference is right on {len(cases) - len(wrong)} of {len(cases)} tests.")
        return
    with tempfile.TemporaryDirectory() as folder:
        rows = {case.name: on_backends(case, backends, Path(folder)) for case in cases}
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    for name in backends:
        groups = collections.defaultdict(list)
        for test, row in rows.items():
            verdict, right, _ = row[name]
            groups[verdict + {None: "", True: ", right", False: ", wrong"}[right]].append(test)
        print(f"{name}, {len(rows)} tests")
        for group, tests in sorted(groups.items()):
            is_usual = group in ("passed, right", "refused", "not opened")
            print(f"  {group}: {len(tests)}", *([] if is_usual else tests))


if __name__ == "__main__":
    main()
