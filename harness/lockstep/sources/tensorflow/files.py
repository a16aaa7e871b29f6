"""Opens a model that is on disk, as a `tf.Module` of functions with fixed signatures."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lockstep.errors import UsageError, unknown
from lockstep.ir.models import OpenOptions
from lockstep.model_source import start_of
from lockstep.sources.tensorflow import keras_models
from lockstep.sources.tensorflow.frozen_graphs import read_frozen_graph
from lockstep.sources.tensorflow.keras_models import keras_module
from lockstep.sources.tensorflow.runtime import error_text, keep_off_gpus
from lockstep.sources.tensorflow.saved_models import Opened, read_saved_model

_OPENED = "_lockstep_opened"


def open_model(path: Path, options: OpenOptions) -> Any:
    """For a path that the format has claimed."""
    keep_off_gpus()
    try:
        if path.is_file() and path.suffix.lower() in (".pb", ".pbtxt"):
            function, frozen = read_frozen_graph(path, options.input_names, options.output_names)
            return module_of(Opened(None, {"predict": function}, {"predict": frozen}))
        if any(path.glob("saved_model.pb*")):
            return module_of(read_saved_model(path, options.tags, options.served_only))
        if path.is_file() and not start_of(path).startswith((keras_models.HDF5, keras_models.ZIP)):
            raise UsageError(
                f"Cannot load {path}. It is neither HDF5 nor a zip archive, as Keras writes."
            )
        built, source = keras_models.read_keras(path, options.allow_code)
        module = keras_module(built)
        sources = {"predict": source} if source and not keras_models.is_on_jax(built) else {}
        vars(module)[_OPENED] = opened = Opened(built, {"predict": module.predict}, sources)
        opened.remember_variables()
        return module
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in whichever library happens to read it.
        cause = f"{type(error).__name__}: {error_text(error)}"
        raise UsageError(f"Cannot load {path}. {cause}\n{_advice(path, error)}") from None


def opened_of(module: Any) -> Opened:
    """What `open_model` knows of a module's functions. Nothing, for any other module."""
    return getattr(module, "__dict__", {}).get(_OPENED) or Opened(module, {})


def module_of(opened: Opened) -> Any:
    module = tf.Module()
    module.loaded = opened.owner
    opened.remember_variables()
    vars(module).update(opened.functions, **{_OPENED: opened})
    return module


def _advice(path: Path, error: Exception) -> str:
    text = f"{error} {error.__context__}"
    if op := re.search(r"(?:Op type not registered|No op named) '?(\w+)", text):
        return (
            f"{op[1]} is an op of another package, such as tensorflow-text. Write a function that "
            "imports it and returns lockstep.load_model(path), and check file.py:function."
        )
    if path.is_dir() and re.search("Failed to find any matching files|No such file", text):
        return "A file of it is missing. Copy the whole folder, with variables/ and assets/."
    damage = zipfile.BadZipFile, EOFError, tf.errors.DataLossError, tf.errors.OutOfRangeError
    signs = "truncated file|Cannot parse file|Read less bytes|Read fewer bytes|hecksum|bad magic"
    if isinstance(error, damage) or re.search(signs, text):
        return "The file is damaged or was cut short. Copy it again."
    return "Load it with the TensorFlow that saved it, and save it again as a SavedModel."


def signature_module(module: Any, name: str, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """Leaves a loaded SavedModel one signature, which takes and returns the named tensors."""
    signatures = opened_of(module).signatures
    if name not in signatures:
        raise UsageError(f"In the SavedModel: {unknown('signature', name, signatures)}")
    signature = signatures[name]
    specs = dict(zip(signature._arg_keywords, signature.inputs, strict=False))
    for kind, wanted, known in (
        ("input", inputs, specs),
        ("output", outputs, signature.structured_outputs),
    ):
        for key in wanted:
            if key not in known:
                raise UsageError(f"In the signature {name!r}: {unknown(kind, key, known)}")

    def call(*values: Any) -> dict[str, Any]:
        results = signature(**dict(zip(inputs, values, strict=True)))
        return {key: results[key] for key in outputs or results}

    named = [tf.TensorSpec(specs[key].shape, specs[key].dtype, key) for key in inputs]
    opened_of(module).sources.pop(name, None)  # This is another function than the file's.
    setattr(module, name, tf.function(call, autograph=False).get_concrete_function(*named))
    return module
