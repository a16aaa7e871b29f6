"""Opens a model that is on disk, as a `tf.Module` of functions with fixed signatures."""

import importlib.util
import inspect
import itertools
import json
import sys
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.saved_model import loader_impl

from lockstep.errors import UsageError, unknown
from lockstep.model.runtime import error_text, keep_off_gpus
from lockstep.model.sites import raised_at

_KINDS = "a SavedModel folder, a .keras or .h5 file, or file.py:Class"

_SIGNATURES = "_lockstep_signatures"
_REFERENCE_VARIABLES = ("Variable", "VariableV2")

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
            return keras_module(_read_keras(path, allow_code))
    except UsageError:
        raise
    except Exception as error:  # A damaged file fails in whichever library happens to read it.
        cause = f"{type(error).__name__}{raised_at(error) if file else ''}: {error_text(error)}"
        advice = "" if file else " If the file was cut short, copy it again."
        if "Could not locate" in cause or "Unknown layer" in cause:
            advice = " It needs your own classes: check it as file.py:Class, or use model.export()."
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
    return keras_module(built) if is_keras_model(built) else built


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


def is_keras_model(value: Any) -> bool:
    """A model or a layer, of Keras 3 or of tf-keras. It imports neither."""
    return any(
        base.__name__ == "Layer" and base.__module__.startswith(("keras", "tf_keras"))
        for base in type(value).__mro__
    )


def keras_arguments(model: Any, args: tuple[Any, ...]) -> Any:
    """Keras takes NumPy's default float64 as its own float type. So a backend need not have it."""

    def narrow(value: Any) -> Any:
        wide = isinstance(value, np.ndarray) and value.dtype == np.float64
        return value.astype(np.float32) if wide else value

    types = {str(model.dtype), *(str(tensor.dtype) for tensor in _keras_inputs(model))}
    return args if any("float64" in name for name in types) else tf.nest.map_structure(narrow, args)


def call_keras(model: Any, *inputs: Any) -> Any:
    """Several inputs go in one list, unless the model's `call` has a parameter for each."""
    parameters = inspect.signature(model.call).parameters.values()
    own = itertools.takewhile(lambda p: p.name not in ("training", "mask"), parameters)
    kinds = [p.kind for p in own if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    takes_one = len(kinds) == 1 and inspect.Parameter.VAR_POSITIONAL not in kinds
    return model(list(inputs)) if takes_one and len(inputs) > 1 else model(*inputs)


def keras_module(model: Any) -> Any:
    """Its one function is `predict`, which for a subclassed model has no signature."""
    module = tf.Module()
    module.model = model
    inputs = _keras_inputs(model)
    if not inputs:
        module.predict = tf.function(lambda x: model(x, training=False), autograph=False)
        return module
    structure = getattr(model, "_inputs_struct", inputs if len(inputs) > 1 else inputs[0])
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), structure)
    predict = tf.function(lambda *args: model(args[0], training=False), autograph=False)
    module.predict = predict.get_concrete_function(specs)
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
    signatures, duplicates = dict(loaded.signatures), []
    if any(
        op.type in _REFERENCE_VARIABLES
        for s in signatures.values()
        for op in s.graph.get_operations()
    ):
        signatures = _frozen_signatures(folder, tags)
    for name, concrete in signatures.items():
        name = f"signature_{name}" if name in functions else name
        functions[name] = concrete
        if _only_calls(concrete.function_def, wrapped):
            duplicates.append(name)
    vars(module).update(functions, **{DUPLICATES: tuple(duplicates), _SIGNATURES: signatures})
    return module


def _only_calls(function: Any, wrapped: Collection[str]) -> bool:
    """Whether a function does nothing but pass its arguments to one of the `wrapped`."""
    nodes = [node for node in function.node_def if node.op not in ("Identity", "NoOp")]
    if len(nodes) != 1 or not nodes[0].op.endswith("PartitionedCall"):
        return False
    callee = nodes[0].attr["f"].func.name
    return callee in wrapped or _only_calls(context.get_function_def(callee), wrapped)


def _frozen_signatures(folder: Path, tags: Collection[str] | None) -> dict[str, Any]:
    """TF1's reference variables exist only in a session, so their values become constants."""
    v1 = tf.compat.v1
    tags = tags or loader_impl.parse_saved_model(str(folder)).meta_graphs[0].meta_info_def.tags
    with tf.Graph().as_default(), v1.Session() as session:
        meta = v1.saved_model.load(session, list(tags), str(folder))
        signatures = {k: s for k, s in meta.signature_def.items() if not k.startswith("__")}
        ends = [t.name.partition(":")[0] for s in signatures.values() for t in s.outputs.values()]
        frozen = v1.graph_util.convert_variables_to_constants(session, meta.graph_def, ends)

    def trace(signature: Any) -> Any:
        def call(**inputs: Any) -> dict[str, Any]:
            feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
            names = [tensor.name for tensor in signature.outputs.values()]
            needed = v1.graph_util.extract_sub_graph(frozen, [n.partition(":")[0] for n in names])
            used = {node.name for node in needed.node}
            feeds = {name: value for name, value in feeds.items() if name.partition(":")[0] in used}
            return dict(
                zip(signature.outputs, tf.import_graph_def(needed, feeds, names, ""), strict=True)
            )

        specs = {k: tf.TensorSpec(t.tensor_shape, t.dtype, k) for k, t in signature.inputs.items()}
        return tf.function(call, autograph=False).get_concrete_function(**specs)

    return {name: trace(signature) for name, signature in signatures.items()}


def signature_module(
    folder: str, tags: Collection[str], name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> Any:
    """A module with one signature of a SavedModel, taking and returning the named tensors."""
    module = load_model(folder, tags=tags)
    signatures = getattr(module, _SIGNATURES)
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
