"""Opens a model that is on disk, as a `tf.Module` of functions with fixed signatures."""

import importlib.util
import inspect
import json
import sys
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lockstep.errors import UsageError, unknown
from lockstep.model.runtime import error_text, keep_off_gpus
from lockstep.model.sites import raised_at

_KINDS = "a SavedModel folder, a .keras or .h5 file, or file.py:Class"

DUPLICATES = "_lockstep_duplicates"
"""An attribute of the module: the signatures that only wrap another of its functions."""


def load_model(
    model: str | Path, allow_code: bool = False, tags: Collection[str] | None = None
) -> Any:
    """Opens a SavedModel folder, a `.keras` or `.h5` file, or `file.py:Class`.

    A Keras file that holds Python code (a Lambda layer) is refused unless `allow_code` is set.
    """
    keep_off_gpus()
    file, _, name = str(model).rpartition(":")
    path = Path(model)
    try:
        if file.endswith(".py"):
            return _from_source(Path(file), name)
        if not path.exists():
            raise UsageError(f"There is no {path}. Give {_KINDS}.")
        if path.name == "saved_model.pb" or path.is_dir():
            return _from_saved_model(path if path.is_dir() else path.parent, tags)
        if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
            return _from_keras(_read_keras(path, allow_code))
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in whichever library happens to read it.
        cause = f"{type(error).__name__}{raised_at(error) if file else ''}: {error_text(error)}"
        advice = "" if file else " If the file was cut short, copy it again."
        raise UsageError(f"Cannot load {model}. {cause}{advice}") from None
    hints = {".py": f" Name the class: {path}:MyModule", ".tflite": " Pass it as --candidate."}
    hints[".vmfb"] = hints[".tflite"]
    raise UsageError(f"{path} is not {_KINDS}.{hints.get(path.suffix, '')}")


def _from_source(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"_lockstep_model_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise UsageError(f"There is no {path}.")
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # Not beside the user's model.
    try:
        spec.loader.exec_module(source)
        if not callable(getattr(source, name, None)):
            classes = [key for key, value in vars(source).items() if inspect.isclass(value)]
            raise UsageError(f"In {path}: {unknown('class', name, classes)}")
        built = getattr(source, name)()
    finally:
        sys.dont_write_bytecode = before
    return (
        _from_keras(built) if isinstance(built, tf.keras.Model) and _keras_inputs(built) else built
    )


def _read_keras(path: Path, allow_code: bool) -> Any:
    import h5py

    if path.suffix.lower() == ".keras":
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json")
    else:
        with h5py.File(path, "r") as file:
            config = file.attrs.get("model_config")
        if config is None:
            raise UsageError(f"{path} holds only weights. Save the whole model with model.save().")
    if not allow_code and "Lambda" in _class_names(json.loads(config)):
        raise UsageError(
            f"{path} has a Lambda layer, and loading it runs code from the file. "
            "If you trust the file, pass --allow_code."
        )
    return tf.keras.models.load_model(path, compile=False, safe_mode=not allow_code)


def _class_names(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        yield str(config.get("class_name"))
    for child in (
        config.values() if isinstance(config, dict) else config if isinstance(config, list) else ()
    ):
        yield from _class_names(child)


def _keras_inputs(model: Any) -> list[Any]:
    try:
        return list(model.inputs or ())
    except (AttributeError, ValueError):
        return []


def _from_keras(model: Any) -> Any:
    inputs = _keras_inputs(model)
    specs = [tf.TensorSpec(value.shape, value.dtype, value.name) for value in inputs]
    if not specs:
        raise UsageError(
            f"The Keras model {model.name!r} does not declare its inputs. Start it with "
            "keras.Input, or write it as a SavedModel with model.export()."
        )
    structure = getattr(model, "_inputs_struct", inputs if len(inputs) > 1 else inputs[0])

    def predict(*flat: Any) -> Any:
        return model(tf.nest.pack_sequence_as(structure, flat), training=False)

    module = tf.Module()
    module.model = model
    module.predict = tf.function(predict, autograph=False).get_concrete_function(*specs)
    return module


def _from_saved_model(folder: Path, tags: Collection[str] | None) -> Any:
    if not any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
        inside = sorted(folder.glob("*/saved_model.pb"))
        hint = f"Did you mean {inside[-1].parent}?" if inside else f"Give {_KINDS}."
        raise UsageError(f"{folder} is not a SavedModel: it has no saved_model.pb. {hint}")
    loaded = tf.saved_model.load(str(folder), tags=tags and list(tags))
    module = tf.Module()
    module.loaded = loaded
    functions = {}
    for name, value in vars(loaded).items():
        if not name.startswith("_") or name == "__call__":
            for count, concrete in enumerate(getattr(value, "concrete_functions", ()), 1):
                functions[name if count == 1 else f"{name}_{count}"] = concrete
    wrapped = {concrete.name.decode() for concrete in functions.values()}
    duplicates = []
    for name, concrete in loaded.signatures.items():
        if name not in functions:
            functions[name] = concrete
            if wrapped & set(concrete.graph._functions):
                duplicates.append(name)
    vars(module).update(functions, **{DUPLICATES: tuple(duplicates)})
    return module


def signature_module(
    folder: str, tags: Collection[str], name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> Any:
    """A module with one signature of a SavedModel, taking and returning the named tensors."""
    module = load_model(folder, tags=tags)
    signatures = module.loaded.signatures
    if name not in signatures:
        raise UsageError(f"In {folder}: {unknown('signature', name, signatures)}")
    signature = signatures[name]
    specs = signature.structured_input_signature[1]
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
    setattr(module, name, tf.function(call, autograph=False).get_concrete_function(*named))
    return module
