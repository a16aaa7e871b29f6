"""Converts the op corpus to `.tflite` files, and checks each file alone on LiteRT.

    python benchmarks/litert/op_files.py FOLDER [--match=conv]

The files stay in FOLDER, so a second run needs no TensorFlow. The reference is right on a float or
an integer file if it gives what TensorFlow gives for the op that the file was converted from.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import multiprocessing
import re
from pathlib import Path

import numpy as np

import lockstep
from lockstep.backends import registry
from lockstep.corpus.ops import all_cases
from lockstep.settings import resolve


def convert(case, folder):
    import tensorflow as tf

    from lockstep.corpus import calls

    inputs, stem = calls.inputs_of(case), case.name.replace("/", "-")
    body = eval(
        f"lambda {', '.join(case.op.inputs)}: {case.op.call}", {"tf": tf, "grad": calls.grad}
    )

    def named(*args):
        return {f"y{at}": y for at, y in enumerate(tf.nest.flatten(body(*args)))}

    module = tf.Module()
    module.f = tf.function(named, autograph=False)
    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{at}") for at, x in enumerate(inputs)]
    np.savez(
        folder / f"{stem}.npz",
        **module.f(*inputs),
        **{s.name: x for s, x in zip(specs, inputs, strict=True)},
    )
    is_first = case == case.op.cases[0] and case.dtype == "float32"
    for kind in ("plain", "int8", "int16")[: 3 if is_first else 1]:
        functions = [module.f.get_concrete_function(*specs)]
        converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, module)
        if kind != "plain":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            sample = {spec.name: x for spec, x in zip(specs, inputs, strict=True)}
            converter.representative_dataset = [sample].__iter__
        if kind == "int16":
            ops = tf.lite.OpsSet
            wide = ops.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
            converter.target_spec.supported_ops = [wide, ops.TFLITE_BUILTINS]
        with contextlib.redirect_stdout(io.StringIO()):
            (folder / f"{stem}.{kind}.tflite").write_bytes(converter.convert())


def untried(folder, pattern):
    cases = (
        own for own in all_cases() if not own.edge and own.dtype in (own.op.dtypes[0], "int32")
    )
    markers = {case: folder / f"{case.name.replace('/', '-')}.tried" for case in cases}
    return {
        case: own
        for case, own in markers.items()
        if re.search(pattern, own.stem) and not own.exists()
    }


def convert_all(folder, pattern):
    for case, marker in untried(folder, pattern).items():
        marker.touch()
        with contextlib.suppress(Exception):  # The converter lacks many ops.
            convert(case, folder)


def judge(path, backends):
    """Yields a group, and the text of any result that needs a look."""
    stem, kind = path.stem.rsplit(".", 1)
    arrays = np.load(path.with_name(f"{stem}.npz"))
    function = lockstep.load_model(path)
    inputs = [arrays[name] for name in function.source.inputs]
    result = lockstep.compare_backends(function, *inputs, backends=backends, audit=True)
    if failure := result.failures.get(result.reference):
        yield "the reference refuses it", failure.summary
        return
    if kind == "plain":
        pairs = [(own, arrays[key]) for key, own in result.outputs[result.reference].items()]
        pairs = [
            (a.astype(complex), b.view(a.dtype).astype(complex))
            if b.itemsize == a.itemsize
            else (a, b)
            for a, b in pairs
        ]
        is_right = all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4, True) for a, b in pairs)
        yield (
            f"the reference {'gives' if is_right else 'differs from'} TensorFlow's result",
            " " * (not is_right),
        )
    for name in (spec.name for spec in backends):
        verdict = result.failed.get(name, "undecided" if name in result.undecided else "agrees")
        yield f"{kind} on {name}: {verdict}", "" if verdict == "agrees" else str(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--match", default="", help="A pattern for the files' names.")
    arguments = parser.parse_args()
    folder, counts = arguments.folder, collections.Counter()
    folder.mkdir(exist_ok=True)
    # The converter crashes on some ops. The next process goes on after that one.
    while untried(folder, arguments.match):
        process = multiprocessing.Process(target=convert_all, args=(folder, arguments.match))
        process.start()
        process.join()
    usual = registry.spec_of("tflite", resolve())
    backends = [usual, dataclasses.replace(usual.with_options(xnnpack=False), name="builtin")]
    for path in sorted(folder.glob("*.tflite")):
        for group, text in judge(path, backends) if re.search(arguments.match, path.name) else ():
            counts[group] += 1
            if text:
                print(f"== {path.name}: {group}\n{text}", flush=True)
    print(*(f"{count:5}  {group}" for group, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
