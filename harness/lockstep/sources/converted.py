"""Gives a `.tflite` or an `.onnx` file the form of a model, so that it can be the reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lockstep.arrays import Spec
from lockstep.model import files
from lockstep.sources.tensorflow.saved_models import Opened
from lockstep.model_source import Source, stamp_of


def module_with_types(path: Path, functions: Mapping[str, Sequence[Sequence[Spec]]]) -> Any:
    """Its functions have the file's inputs and outputs, and compute nothing: the file does."""
    opened = Opened(None, {})
    for name, (inputs, outputs) in functions.items():
        # TensorFlow takes only plain names for arguments, so those of the file are set afterwards.
        specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs]
        function = opened.functions[name] = _returning(outputs).get_concrete_function(*specs)
        function._arg_keywords = [spec.name for spec in inputs]
        names = tuple(spec.name for spec in inputs), tuple(sorted(spec.name for spec in outputs))
        opened.sources[name] = Source(
            "converted", str(path.absolute()), stamp_of(path), *names, name
        )
    return files.module_of(opened)


def _returning(outputs: Sequence[Spec]) -> Any:
    return tf.function(lambda *_: {s.name: tf.zeros([], s.dtype) for s in outputs}, autograph=False)
