"""Keras 3 and Keras 2 models: reading their files, and calling them."""

import importlib
import importlib.util
import inspect
import itertools
import json
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from lockstep.arrays import Spec
from lockstep.errors import UsageError
from lockstep.model_source import Source, stamp_of, start_of
from lockstep.sources.tensorflow.runtime import error_text

HDF5, ZIP = b"\x89HDF", b"PK\x03\x04"
"""What the two kinds of Keras file start with. Some releases wrote HDF5 under the name .keras."""

Library = Literal["keras", "tf_keras"]

_INSTALL = (
    "It was saved by Keras {}, which needs Lockstep's keras2 extra. "
    'Run: pip install "tf-keras>=2.22,<2.23"'
)


def read_keras(path: Path, allow_code: bool) -> tuple[Any, Source | None]:
    """Loads a file with the major version of Keras that saved it, where that is installed.

    It has no source if a converter's own process could not load it, or if it has no signature.
    """
    config, version = _config_and_version(path)
    if not allow_code and "Lambda" in _class_names(config):
        raise UsageError(
            f"{path} has a Lambda layer, and loading it runs code from the file. "
            "If you trust the file, pass --allow_code."
        )
    is_old = version.startswith(("1.", "2."))
    library: Library = "tf_keras" if is_old and importlib.util.find_spec("tf_keras") else "keras"
    try:
        model = load_with(library, path, allow_code)
    except (ValueError, TypeError, KeyError, AttributeError, ImportError, IndexError) as error:
        if is_old and library == "keras":  # Keras 3 reads only the simplest of these.
            raise UsageError(f"Cannot load {path}. {_INSTALL.format(version)}") from None
        pattern = r"(?:Could not locate \w+|Unknown [a-z ]+?:) ?'?([\w>]+)"
        if own := re.search(pattern, f"{error} {error.__context__}"):
            raise UsageError(
                f"Cannot load {path}. It needs your own class or function, {own[1]}. Write a "
                "function that loads the model with it, and check file.py:function. Or check the "
                "SavedModel that model.export() writes."
            ) from None
        if "bad marshal data" in str(error):
            raise UsageError(
                f"Cannot load {path}. Its Lambda layer holds another Python version's bytecode. "
                "Load it with that Python, and check the SavedModel that model.export() writes."
            ) from None
        raise UsageError(
            f"Cannot load {path}, which Keras {version or 'of an unknown version'} saved. "
            f"{error_text(error)} Load it with that Keras, and check a SavedModel of it."
        ) from None
    inputs = tuple(x.name.partition(":")[0] for x in tf.nest.flatten(_input_structure(model)))
    registered = importlib.import_module(library).utils.get_custom_objects()
    text, modules = json.dumps(config), [type(x).__module__ for x in model._flatten_layers()]
    is_custom = any(json.dumps(name) in text for name in registered)
    if not inputs or is_custom or not all(name.startswith(library) for name in modules):
        return model, None
    outputs = _served_outputs(model, library)
    place = str(path.absolute()), stamp_of(path)
    return model, Source(library, *place, inputs, outputs, allow_code=allow_code)


def load_with(library: str, path: Path, allow_code: bool) -> Any:
    if path.is_dir() or start_of(path).startswith(ZIP):
        # Both versions choose their reader by the file's suffix, so it is named here.
        reader = importlib.import_module(f"{library}.src.saving.saving_lib")
        if path.is_dir() or path.suffix == ".keras":
            return reader.load_model(str(path), compile=False, safe_mode=not allow_code)
        raise UsageError(f"{path} is a Keras archive. Rename it to {path.stem}.keras.")
    place = "legacy.saving.legacy_h5_format" if library == "keras" else "saving.legacy.hdf5_format"
    read = importlib.import_module(f"{library}.src.{place}").load_model_from_hdf5
    safety = {"safe_mode": not allow_code} if library == "keras" else {}
    return read(str(path), compile=False, **safety)


def with_shapes(model: Any, source: Source, shapes: Mapping[str, Spec]) -> Any:
    """A model of the same layers, with inputs of these shapes."""
    keras = importlib.import_module(source.kind)

    def fixed(tensor: Any) -> Any:
        name = tensor.name.partition(":")[0]
        return keras.Input(batch_shape=shapes[name].shape, dtype=tensor.dtype, name=name)

    inputs = tf.nest.map_structure(fixed, _input_structure(model))
    outputs = tf.nest.flatten(model(inputs))
    named = [
        keras.layers.Identity(name=n, dtype=y.dtype)(y)
        for n, y in zip(source.outputs, outputs, strict=True)
    ]
    return keras.Model(inputs, dict(zip(source.outputs, named, strict=True)))


def _config_and_version(path: Path) -> tuple[Any, str]:
    if path.is_dir() or start_of(path).startswith(ZIP):
        folder = path if path.is_dir() else zipfile.Path(path)
        if not (folder / "config.json").exists():
            raise UsageError(f"{path} is an archive, but no Keras model. Unpack it first.")
        config, metadata = (
            json.loads((folder / name).read_bytes()) for name in ("config.json", "metadata.json")
        )
        return config, str(metadata.get("keras_version", ""))
    import h5py

    with h5py.File(path, "r") as file:
        config, version = (file.attrs.get(key, "") for key in ("model_config", "keras_version"))
    if not config:
        raise UsageError(
            f"{path} holds only weights. Save the whole model with model.save(), or write a "
            "function that builds it and loads them, and check file.py:function."
        )
    return json.loads(config), version.decode() if isinstance(version, bytes) else str(version)


def _served_outputs(model: Any, library: Library) -> tuple[str, ...]:
    """What a SavedModel of it calls its flat outputs."""
    if library == "tf_keras":
        return tuple(model.output_names)
    structure = getattr(getattr(model, "_functional", model), "_outputs_struct", model.outputs)
    if isinstance(structure, Mapping) and not any(map(tf.nest.is_nested, structure.values())):
        return tuple(sorted(structure))
    return tuple(f"output_{index}" for index in range(len(model.outputs)))


def _input_structure(model: Any) -> Any:
    inputs = _keras_inputs(model)
    plain = inputs[0] if len(inputs) == 1 else inputs
    return (
        getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", plain)) if inputs else []
    )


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
    on_jax = OnJax(model) if is_on_jax(model) else None
    call = vars(module)["_call"] = on_jax or model  # A trace does not keep its variables alive.
    module.predict = tf.function(lambda x: call(x, training=False), autograph=False)
    if not _keras_inputs(model):
        return module
    specs = tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype, x.name.partition(":")[0]), _input_structure(model)
    )
    predict = tf.function(lambda *args: call(args[0], training=False), autograph=False)
    try:
        module.predict = predict.get_concrete_function(specs)
    except Exception:
        # Some layers cannot take JAX's open dimensions. Any other error comes again with a call.
        if not on_jax:
            raise
    return module


def is_on_jax(model: Any) -> bool:
    keras = sys.modules.get("keras")
    return bool(keras and isinstance(model, keras.Layer) and keras.backend.backend() == "jax")


def runs_on_jax(root: Any) -> bool:
    """Whether it is a model of Keras's JAX backend, or the `keras_module` of one."""
    return is_on_jax(root) or isinstance(getattr(root, "__dict__", {}).get("_call"), OnJax)


class OnJax:
    """Calls a model of Keras's JAX backend inside a `tf.function`, as one `XlaCallModule` op."""

    def __init__(self, model: Any) -> None:
        self._model, self.call = model, model.call
        self._variables: list[list[Any]] = []

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        import jax
        from jax.experimental import jax2tf

        model = self._model
        if not self._variables:
            with tf.init_scope():
                if not model.built:
                    zeros = tf.nest.map_structure(_zeros_like, inputs)
                    model(*zeros, **options)
                sides = model.trainable_variables, model.non_trainable_variables
                self._variables = [[_as_variable(own) for own in side] for side in sides]
        changed: list[int] = []

        def run(trained: Any, others: Any, *given: Any) -> Any:
            outputs, after = model.stateless_call(trained, others, *given, **options)
            changed[:] = [at for at, value in enumerate(after) if value is not others[at]]
            return outputs, [after[at] for at in changed]

        def convert(are_alike: bool) -> Any:
            """The inputs share their batch size. With `are_alike` they share all open sizes."""
            numbers = itertools.count()

            def dimensions(x: Any) -> str:
                names = (
                    0 if are_alike or not axis else next(numbers) for axis in range(x.shape.rank)
                )
                sizes = enumerate(zip(x.shape.as_list(), names, strict=True))
                return ", ".join(
                    "_" if size is not None else f"size{a}_{n}" for a, (size, n) in sizes
                )

            shapes = None, None, *jax.tree.map(dimensions, inputs)
            options = {"with_gradient": False, "native_serialization_platforms": ["cpu"]}
            return jax2tf.convert(run, polymorphic_shapes=shapes, **options)(
                *self._variables, *inputs
            )

        try:
            outputs, updates = convert(are_alike=False)
        except (TypeError, ValueError):
            outputs, updates = convert(are_alike=True)
        for at, value in zip(changed, updates, strict=True):
            self._variables[1][at].assign(value)
        return outputs


def _zeros_like(x: Any) -> Any:
    return np.zeros([1 if size is None else size for size in x.shape], x.dtype.as_numpy_dtype)


def _as_variable(variable: Any) -> Any:
    return tf.Variable(np.asarray(variable), trainable=False, name=variable.path)
