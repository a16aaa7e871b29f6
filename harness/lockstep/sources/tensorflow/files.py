"""Opens a model that is on disk, as a `tf.Module` of functions with fixed signatures."""

import contextlib
import importlib.util
import re
import sys
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lockstep.errors import UsageError, unknown
from lockstep.model import keras_models, stablehlo_programs
from lockstep.sources.tensorflow.frozen_graphs import read_frozen_graph
from lockstep.sources.tensorflow.jax_functions import is_jitted
from lockstep.sources.tensorflow.keras_models import is_keras_model, keras_module
from lockstep.sources.tensorflow.runtime import error_text, keep_off_gpus
from lockstep.sources.tensorflow.saved_models import Opened, read_saved_model
from lockstep.ir.sites import raised_at
from lockstep.model_source import files_of, start_of

_KINDS = "a SavedModel folder, a .keras, .h5, .mlir or frozen .pb file, or file.py:Class"
_OPENED = "_lockstep_opened"
_SAVED_MODEL_FILES = "saved_model.pb", "saved_model.pbtxt"
_CHECKPOINT = "A checkpoint holds only weights. Save the whole model, or build it in file.py:Class."

_ADVICE = {
    ".py": "Name the class: {}:MyModule",
    **dict.fromkeys([".tflite", ".onnx", ".vmfb"], "Pass it as --candidate."),
    **dict.fromkeys([".ckpt", ".index", ".meta", ".safetensors"], _CHECKPOINT),
    **dict.fromkeys([".gz", ".tar", ".tgz", ".zip"], "Unpack it first."),
}


def load_model(
    model: str | Path,
    allow_code: bool = False,
    tags: Collection[str] | None = None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    served_only: bool = False,
) -> Any:
    """Opens a SavedModel folder, a Keras file, a frozen graph, StableHLO, or `file.py:Class`.

    Args:
        allow_code: Loads a Keras file that holds Python code (a Lambda layer).
        tags: Chooses among a SavedModel's graphs.
        input_names, output_names: A frozen graph's tensors. Without them, Lockstep guesses.
        served_only: Leaves out the traces that Keras 2 saves for itself, which load slowly.
    """
    keep_off_gpus()
    file, _, name = str(model).rpartition(":")
    path = Path(model).parent if Path(model).name in _SAVED_MODEL_FILES else Path(model)
    is_graph = path.suffix.lower() in (".pb", ".pbtxt") and not path.is_dir()
    if (input_names or output_names) and not is_graph:
        raise UsageError("--input_names and --output_names are for a frozen graph, a .pb file.")
    try:
        if file.endswith(".py"):
            return _from_source(Path(file), name)
        if not Path(model).exists():
            raise UsageError(f"There is no {model}. Give {_KINDS}.")
        _refuse_stand_ins(path)
        if is_graph:
            function, frozen = read_frozen_graph(path, input_names, output_names)
            return module_of(Opened(None, {"predict": function}, {"predict": frozen}))
        if any((path / name).is_file() for name in _SAVED_MODEL_FILES):
            return module_of(read_saved_model(path, tags, served_only))
        if stablehlo_programs.is_program(path):
            return module_of(stablehlo_programs.read_program(path))
        if _is_keras_file(path):
            built, source = keras_models.read_keras(path, allow_code)
            module = keras_module(built)
            sources = {"predict": source} if source and not keras_models.is_on_jax(built) else {}
            vars(module)[_OPENED] = opened = Opened(built, {"predict": module.predict}, sources)
            opened.remember_variables()
            return module
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in whichever library happens to read it.
        cause = f"{type(error).__name__}{raised_at(error) if file else ''}: {error_text(error)}"
        advice = "" if file.endswith(".py") else _advice(path, error)
        raise UsageError(f"Cannot load {model}. {cause}\n{advice}".rstrip()) from None
    if path.is_dir():
        inside = sorted(path.glob("*/saved_model.pb")) or sorted(path.glob("*/*/saved_model.pb"))
        inside = [p.parent for p in inside] or [*path.glob("*.keras"), *path.glob("*.pb")]
        hint = f"Did you mean {inside[-1]}?" if inside else f"Give {_KINDS}."
        raise UsageError(f"{path} is not a SavedModel: it has no saved_model.pb. {hint}")
    raise UsageError(f"{path} is not {_KINDS}. {_ADVICE.get(path.suffix, '').format(path)}".strip())


def opened_of(module: Any) -> Opened:
    """What `load_model` knows of a module's functions. Nothing, for any other module."""
    return getattr(module, "__dict__", {}).get(_OPENED) or Opened(module, {})


def module_of(opened: Opened) -> Any:
    module = tf.Module()
    module.loaded = opened.owner
    opened.remember_variables()
    vars(module).update(opened.functions, **{_OPENED: opened})
    return module


def _is_keras_file(path: Path) -> bool:
    if path.is_dir():
        return all((path / name).is_file() for name in ("config.json", "metadata.json"))
    if path.suffix.lower() not in (".keras", ".h5", ".hdf5"):
        return start_of(path).startswith(keras_models.HDF5)
    if not start_of(path).startswith((keras_models.HDF5, keras_models.ZIP)):
        raise UsageError(
            f"Cannot load {path}. It is neither HDF5 nor a zip archive, as Keras writes."
        )
    return True


def _refuse_stand_ins(path: Path) -> None:
    """What a download or a clone leaves in place of a file."""
    for file in (file for file in files_of(path) if "assets" not in file.parts[len(path.parts) :]):
        start = start_of(file).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise UsageError(f"{file} is only a Git LFS pointer. Run: git lfs pull")
        if start.startswith((b"<!doctype html", b"<html")):
            raise UsageError(f"{file} is a web page. Download the file that the page links to.")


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


def import_named(path: Path, name: str) -> Any:
    """The class or function of this name in a Python file."""
    spec = importlib.util.spec_from_file_location(f"_lockstep_file_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise UsageError(f"There is no {path}.")
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    with _without_bytecode():
        spec.loader.exec_module(source)
    if not callable(found := getattr(source, name, None)):
        known = [key for key, value in vars(source).items() if callable(value)]
        raise UsageError(f"In {path}: {unknown('class or function', name, known)}")
    return found


@contextlib.contextmanager
def _without_bytecode() -> Iterator[None]:
    """Lockstep writes nothing beside the user's model."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _from_source(path: Path, name: str) -> Any:
    with _without_bytecode():
        built = found if is_jitted(found := import_named(path, name)) else found()
    return keras_module(built) if is_keras_model(built) else built


def signature_module(
    folder: str, tags: Collection[str], name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> Any:
    """A module with one signature of a SavedModel, taking and returning the named tensors."""
    module = load_model(folder, tags=tags)
    signatures = opened_of(module).signatures
    if name not in signatures:
        raise UsageError(f"In {folder}: {unknown('signature', name, signatures)}")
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
