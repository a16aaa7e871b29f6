"""Finds the source that a file, an object or a function belongs to, and makes a `Model` of it."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import inspect
import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.errors import UsageError, unknown
from lockstep.ir.models import (
    Format,
    Function,
    Functions,
    Model,
    OpenOptions,
    building_lock,
    seeded_python,
)
from lockstep.ir.program import STABLEHLO, Program
from lockstep.ir.sites import raised_at
from lockstep.model_source import files_of, start_of
from lockstep.settings import Settings
from lockstep.sources.converted import Converted
from lockstep.sources.onnx.format import Onnx
from lockstep.sources.pytorch.format import PyTorch
from lockstep.sources.stablehlo.format import StableHlo
from lockstep.sources.tensorflow.format import TensorFlow
from lockstep.sources.tflite.format import LiteRt

ENTRY_POINTS = "lockstep.sources"

_KINDS = (
    "a SavedModel folder, a .keras, .h5, .onnx, .tflite, .pt2, .mlir or frozen .pb file, or "
    "file.py:Class"
)
_SAVED_MODEL_FILES = "saved_model.pb", "saved_model.pbtxt"
_CHECKPOINT = "A checkpoint holds only weights. Save the whole model, or build it in file.py:Class."
_ADVICE = {
    ".py": "Name the class: {}:MyModule",
    **dict.fromkeys([".vmfb", ".pte"], "Pass it as --candidate."),
    **dict.fromkeys([".ckpt", ".index", ".meta", ".safetensors"], _CHECKPOINT),
    **dict.fromkeys([".gz", ".tar", ".tgz", ".zip"], "Unpack it first."),
}


@functools.cache
def entry_points_in(folder: str) -> list[importlib.metadata.EntryPoint]:
    """For each folder of the path, so that a forked process searches only those that it adds."""
    packages = importlib.metadata.distributions(path=[folder])
    return [entry for own in packages for entry in own.entry_points.select(group=ENTRY_POINTS)]


@functools.cache
def formats() -> Mapping[str, Format]:
    """In the order in which they are asked. TensorFlow comes last, as it traces any function."""
    entries = {own.name: own for folder in sys.path[::-1] for own in entry_points_in(str(folder))}
    plugins = [entry.load()() for entry in entries.values()]
    return {
        own.name: own
        for own in (StableHlo(), Onnx(), LiteRt(), PyTorch(), *plugins, Converted(), TensorFlow())
    }


def imported_formats() -> list[Format]:
    return [own for own in formats().values() if own.is_imported]


def adopter_of(program: Program, form: str) -> Format | None:
    """A source that can give this program a form that its own source cannot."""
    able = (own for own in formats().values() if form in own.adopts and own.is_installed)
    return next(able, None) if STABLEHLO in program.forms else None


def likely_formats(model: str | Path) -> list[Format]:
    """Those that loading this path will probably use, so that their workers can start early."""
    file, path = _split(model)[0], _model_path(model)
    installed = [own for own in formats().values() if own.is_installed]
    with contextlib.suppress(OSError):
        if not file:
            return [own for own in installed if own.claims(path)][:1]
        words = set(re.findall(rb"\w+", file.read_bytes()))
        named = [own for own in installed if any(n.encode() in words for n in own.packages)]
        return named or installed[-1:]
    return []


def _split(model: str | Path) -> tuple[Path | None, str]:
    file, _, name = str(model).rpartition(":")
    return Path(file) if file.endswith(".py") else None, name


def _model_path(model: str | Path) -> Path:
    return Path(model).parent if Path(model).name in _SAVED_MODEL_FILES else Path(model)


def load_model(
    model: str | Path,
    allow_code: bool = False,
    tags: Collection[str] | None = None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    served_only: bool = False,
) -> Any:
    """Opens a SavedModel folder, a Keras file, a frozen graph, `file.py:Class`, or a file of
    ONNX, LiteRT, PyTorch or StableHLO.

    Args:
        allow_code: Loads a Keras file that holds Python code (a Lambda layer).
        tags: Chooses among a SavedModel's graphs.
        input_names, output_names: A frozen graph's tensors. Without them, Lockstep guesses.
        served_only: Leaves out the traces that Keras 2 saves for itself, which load slowly.
    """
    (file, name), path = _split(model), _model_path(model)
    is_graph = path.suffix.lower() in (".pb", ".pbtxt") and not path.is_dir()
    if (input_names or output_names) and not is_graph:
        raise UsageError("--input_names and --output_names are for a frozen graph, a .pb file.")
    try:
        if file:
            with _without_bytecode():
                found = import_named(file, name)
                with building(None):
                    return found if _as_function(found) else found()
        if not Path(model).exists():
            raise UsageError(f"There is no {model}. Give {_KINDS}.")
        _refuse_stand_ins(path)
        if own := next((own for own in formats().values() if own.claims(path)), None):
            own.refuse(path)
            if not own.is_installed:
                raise UsageError(f"{path} needs {own.install}")
            options = OpenOptions(allow_code, tags, input_names, output_names, served_only)
            return own.open(path, options)
    except UsageError:
        raise
    except Exception as error:
        where = raised_at(error) if file else ""
        cause = f"{type(error).__name__}{where}: {imported_formats()[-1].error_text(error)}"
        raise UsageError(f"Cannot load {model}. {cause}") from None
    if path.is_dir():
        inside = sorted(path.glob("*/saved_model.pb")) or sorted(path.glob("*/*/saved_model.pb"))
        inside = [p.parent for p in inside] or [*path.glob("*.keras"), *path.glob("*.pb")]
        hint = f"Did you mean {inside[-1]}?" if inside else f"Give {_KINDS}."
        raise UsageError(f"{path} is not a SavedModel: it has no saved_model.pb. {hint}")
    raise UsageError(f"{path} is not {_KINDS}. {_ADVICE.get(path.suffix, '').format(path)}".strip())


def _refuse_stand_ins(path: Path) -> None:
    """What a download or a clone leaves in place of a file."""
    for file in (file for file in files_of(path) if "assets" not in file.parts[len(path.parts) :]):
        start = start_of(file).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise UsageError(f"{file} is only a Git LFS pointer. Run: git lfs pull")
        if start.startswith((b"<!doctype html", b"<html")):
            raise UsageError(f"{file} is a web page. Download the file that the page links to.")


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


def set_random_seed(seed: int = 0) -> None:
    """Seeds Python, NumPy, and each framework that has been imported."""
    random.seed(seed)
    np.random.seed(seed)
    for own in imported_formats():
        own.seed(seed)


@contextlib.contextmanager
def building(seed: int | None) -> Iterator[None]:
    with building_lock, contextlib.ExitStack() as stack:
        if seed is not None:
            stack.enter_context(seeded_python(seed))
        for own in imported_formats():
            stack.enter_context(own.building(seed))
        yield


def _as_function(value: Any) -> Function | None:
    return next(filter(None, (own.as_function(value) for own in imported_formats())), None)


def _is_model(value: Any) -> bool:
    return any(own.is_model(value) for own in imported_formats())


def build(name: str, constructor: Callable[[], Any], exported: Sequence[str] = ()) -> Model:
    """Calls the constructor with every generator seeded, so the weights are always the same."""
    label = getattr(constructor, "__name__", repr(constructor))
    try:
        with building(0):
            root = constructor if _as_function(constructor) else constructor()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The constructor of module {name!r} ({label}) raised {type(error).__name__}"
            f"{raised_at(error)}: {imported_formats()[-1].error_text(error)}\n"
            "It is called with no arguments. To pass some, give a lambda."
        ) from None
    if not _is_model(root):
        raise UsageError(
            f"The constructor of module {name!r} ({label}) returned a {type(root).__name__}, not a "
            "tf.Module. Derive the class from tf.Module, or give it functions that are wrapped in "
            "jax.jit."
        )
    return _model_of(name, root, exported, seeds=True)


def model_of(module: Any) -> Model:
    """For a module that the user has built, a Keras model, or a function that returns one."""
    if _is_model(module):
        has_name = not (_as_function(module) or isinstance(module, dict | Functions))
        return _model_of(type(module).__name__.lstrip("_") * has_name, module, (), seeds=False)
    if not callable(module):
        raise UsageError(
            f"Session takes a tf.Module or a Keras model, not a {type(module).__name__}. For a "
            "model on disk, pass lockstep.load_model(path). Wrap a JAX function in jax.jit."
        )
    return build(getattr(module, "__name__", "module"), module)


def model_of_function(function: Any, args: Sequence[Any] = ()) -> Model:
    """A model whose one function is this."""
    if not (found := _as_function(function)):
        if not callable(function) or isinstance(function, type):
            raise UsageError(
                f"compare_backends takes a function or a model, not {function!r:.60}. For a "
                "module's functions use lockstep.Session, and for a file lockstep.check_model."
            )
        traced = (own.trace(function, args) for own in formats().values() if own.is_installed)
        if not (found := next(filter(None, traced), None)):
            raise UsageError(
                "A plain function needs TensorFlow. If it is JAX code, wrap it in jax.jit."
            )
    return Model("", {found.name: found}, [found.name], str)


def _model_of(name: str, root: Any, exported: Sequence[str], seeds: bool) -> Model:
    by_format = [own.functions_of(root, seeds) for own in imported_formats()]
    functions = {key: function for own in reversed(by_format) for key, function in own.items()}

    def missing(wanted: str) -> str:
        if inspect.isfunction(inspect.getattr_static(root, wanted, None)):
            return f"{wanted!r} is a plain method. Decorate it with @tf.function, or with @jax.jit."
        return unknown("function", wanted, functions)

    def why_missing(wanted: str) -> str:
        if wanted not in functions:
            return f"In module {name!r}: {missing(wanted)}"
        return (
            f"{name}.{wanted} is not exported. Add it to the exported names in compile_modules, "
            f"which are: {', '.join(exported)}."
        )

    for wanted in (wanted for wanted in exported if wanted not in functions):
        raise UsageError(f"In the exported names of {name!r}: {missing(wanted)}")
    if not functions:
        raise UsageError(f"Module {name!r} has no tf.function. Decorate a method with it.")
    kept = {key: functions[key] for key in exported or functions}
    # Where sources mix, the last one's functions convert the others, as jax2tf does.
    last = next(own for own in reversed(by_format) if own.keys() & kept.keys())
    return Model(
        name, kept, [key for key in kept if key in last and kept[key].is_served], why_missing
    )


def with_own_backends(settings: Settings, sources: Iterable[str]) -> Settings:
    """Selects the usual backends of a model's source, if it has its own and the user chose none."""
    usual = {formats()[name].backends for name in sources}
    if settings.target_backends or len(usual) != 1:
        return settings
    return dataclasses.replace(settings, target_backends=usual.pop() or None)


def settings_for(
    settings: Settings, models: Iterable[Model], names: Sequence[str] = ()
) -> Settings:
    """The settings with what these models, or these functions of theirs, are written in."""
    functions = [model.functions[name] for model in models for name in names or model.functions]
    references = {function.reference for function in functions}
    return dataclasses.replace(
        settings,
        has_jit=any(function.is_jit for function in functions),
        own_reference=references.pop() if len(references) == 1 else Settings.own_reference,
    )
