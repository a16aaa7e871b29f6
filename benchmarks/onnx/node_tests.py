"""Runs ONNX's own node tests on the reference, and on backends through Lockstep's verdict.

    python benchmarks/onnx/node_tests.py [--match=conv]
    python benchmarks/onnx/node_tests.py --out=FOLDER --backends=onnxruntime,openvino [--every=10]

A result is right if it is the test's expected output, within the test's own tolerance. A run on
backends goes on where the last one with that FOLDER stopped. Each wrong result and each crash
leaves a bundle there. `scoreboard.py` reduces those, and writes the table.
"""

import argparse
import collections
import json
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import lockstep
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Block, ProgramError, Tensor
from lockstep.model_source import SHAPES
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


def as_sequence(outputs, name):
    """Lockstep gives a sequence as the values of all its items, and their shapes."""
    return outputs[name], outputs[name + SHAPES]


def as_given(items):
    shapes = np.array([size for item in items for size in item.shape], np.int64)
    return np.concatenate([*map(np.ravel, items)] or [np.zeros(0, np.float32)]), shapes


def on_backend(case, backend, folder):
    """Lockstep's verdict, whether the result is right, and any message."""
    onnx.save(case.model, path := folder / f"{case.name}.onnx")
    inputs, expected = ([*map(as_value, side)] for side in case.data_sets[0])
    if any(
        x is None or (isinstance(x, list) and len({own.shape for own in x}) != 1) for x in inputs
    ):
        return "not opened", None, "An input is left out, or its items differ in shape."
    try:
        given = (np.stack(x) if isinstance(x, list) else x for x in inputs)
        result = lockstep.compare_backends(lockstep.load_model(path), *given, backends=[backend])
    except lockstep.UsageError as error:
        return "not opened", None, str(error)
    if failure := result.failures.get(result.reference):
        return "not opened", None, failure.summary
    if (failure := result.failures.get(backend)) and failure.stage != "crash":
        return "refused", None, failure.summary
    if result.failed:
        result.save(folder / "bundles" / f"{case.name}-{backend}")
    if failure:
        return "crashed", None, failure.summary
    outputs, right = result.outputs[backend], True
    for value, own in zip(case.model.graph.output, expected, strict=True):
        if isinstance(own, list):
            right &= is_right(case, [*as_sequence(outputs, value.name)], [*as_given(own)])
        else:
            right &= is_right(case, outputs[value.name], own)
    verdict = "failed" if result.failed else "undecided" if result.undecided else "passed"
    return verdict, bool(right), str(result) * (verdict != "passed" or not right)


def rows_of(path):
    lines = path.read_text().splitlines() if path.exists() else ()
    return {row["test"]: row for row in map(json.loads, lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", default="", help="Without any, it runs the reference.")
    parser.add_argument("--out", type=Path, default=Path("node_tests"), metavar="FOLDER")
    parser.add_argument("--every", type=int, default=1, help="Takes only every nth test.")
    parser.add_argument("--match", default="", help="A pattern for the tests' names.")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if re.search(arguments.match, case.name)]
    cases, backends = cases[:: arguments.every], [*filter(None, arguments.backends.split(","))]
    if not backends:
        wrong = {case.name: why for case in cases if (why := on_reference(case))}
        print(*(f"{name}: {why}" for name, why in wrong.items()), sep="\n")
        print(f"The reference is right on {len(cases) - len(wrong)} of {len(cases)} tests.")
    for backend in backends:
        arguments.out.mkdir(exist_ok=True)
        done = rows_of(path := arguments.out / f"{backend}.jsonl")
        with path.open("a") as file:
            for case in (case for case in cases if case.name not in done):
                found = on_backend(case, backend, arguments.out)
                row = dict(zip(("verdict", "right", "message"), found, strict=True), test=case.name)
                print(json.dumps(row), file=file, flush=True)
        counts = collections.Counter((r["verdict"], r["right"]) for r in rows_of(path).values())
        for (verdict, right), count in counts.most_common():
            print(f"{backend}: {count} {verdict}", {True: "right", False: "wrong"}.get(right, ""))


if __name__ == "__main__":
    main()
