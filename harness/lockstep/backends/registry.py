"""Turns backend names into descriptions of what to run."""

import functools
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError, unknown
from lockstep.settings import DEFAULT_BACKENDS, Settings
from lockstep.settings.config_file import LAUNCHER_KEYS, SHARED_KEYS
from lockstep.settings.options import OPTIONS, Option, command

ENTRY_POINTS = "lockstep.backends"
TF, NUMPY = "tf", "numpy"
REFERENCES = TF, NUMPY, "torch"
"""The reference's names. Each source has one, and any of them stands for that of the model."""
JAX = "jax"

ALIASES = {"iree_vmvx": "iree_interpreter"}

BUILT_IN = {
    TF: "",
    "iree_interpreter": "lockstep.backends.iree:Interpreter",
    "iree_llvmcpu": "lockstep.backends.iree:LlvmCpu",
    "iree_vulkan": "lockstep.backends.iree:Vulkan",
    "tf_xla": "lockstep.backends.xla:Xla",
    JAX: "lockstep.backends.jax_jit:JaxJit",
    "tflite": "lockstep.backends.tflite:TfLite",
    "onnxruntime": "lockstep.backends.onnx_runtime:OnnxRuntime",
    "openvino": "lockstep.backends.openvino_cpu:OpenVino",
    "inductor": "lockstep.backends.inductor:Inductor",
    "executorch": "lockstep.backends.executorch_cpu:ExecuTorch",
    "iree_llvmcpu_arm64": "lockstep.backends.arm64:LlvmCpuArm64",
    "tflite_arm64": "lockstep.backends.arm64:TfLiteArm64",
}

RECORDED = "lockstep.backends.recorded:Recorded"

CONVERTERS = "tf_xla", "tflite", "onnxruntime"
"""The built-in backends whose workers use TensorFlow, for a model that is TensorFlow's."""

_JAX_CONFIG = (
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
)
"""What JAX 0.10 reads when it compiles. Its other settings act as it traces and lowers."""


class Options(Mapping[str, Any]):
    """A backend's options as a value: it cannot change, and equal options have equal hashes."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(values or {}), default=str, sort_keys=True)

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._text)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(dict(json.loads(self._text)))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"Options({self._text})"

    def without(self, *keys: str) -> "Options":
        return Options({key: value for key, value in self.items() if key not in keys})


class ByBackend(dict[str, Any]):
    """A value for each backend, where `tf` also finds a reference that has another name."""

    def __missing__(self, name: str) -> Any:
        if name != TF or not (own := self.keys() & set(REFERENCES)):
            raise KeyError(name)
        return self[min(own)]


@dataclass(frozen=True)
class BackendSpec:
    """All that a worker needs to host a backend. Two equal specs share one worker."""

    name: str
    factory: str = ""
    """`module:Class`. Empty for the model's own source, such as `tf` or `numpy`."""
    python: str | None = None
    options: Options = field(default_factory=Options)
    """Its own options. One that the backend does not have is an error."""
    shared: Options = field(default_factory=Options)
    """The run's settings. Each applies if the backend has such an option and does not set it."""
    cache: tuple[str, float] = ("", 0)
    """The compile cache's folder, and its size in megabytes."""
    origin: str = field(default="", compare=False)
    """Where the user defined it, for messages."""

    @property
    def is_source(self) -> bool:
        """Whether it is the model's own source, and so has no class."""
        return not self.factory

    @property
    def family(self) -> str:
        """The built-in backend that it is, wherever it runs. Empty for any other class."""
        return family_of(built_in_among([self.factory]))

    @property
    def needs_tensorflow(self) -> bool:
        """Whether its worker is forked from a process that has imported TensorFlow."""
        return not self.python and uses_tensorflow(self.family)

    @property
    def server(self) -> str:
        """The package that its worker is forked with, if a server has that."""
        converts = self.family in ("onnxruntime", "openvino") and _has_torch_model()
        if converts or self.family in ("inductor", "executorch"):
            return "torch"
        return "tensorflow" if self.needs_tensorflow else "iree" * self.family.startswith("iree_")

    @property
    def is_shipped_file(self) -> bool:
        return self.factory.startswith(("lockstep.backends.shipped:", RECORDED))

    @property
    def has_layers(self) -> bool:
        """Whether it may run a file that `--layers` can open."""
        is_file = self.is_shipped_file and not self.factory.endswith(("VmfbFile", "PteFile"))
        return is_file or self.family in ("tflite", "onnxruntime")

    def with_options(self, **options: Any) -> "BackendSpec":
        """The same backend with these options set. Values are read as lockstep.toml's are."""
        if self.is_source and options:
            raise UsageError(f"{self.name} is Lockstep's reference, which has no options.")
        for key in options.keys() & set(SHARED_KEYS):
            options[key] = OPTIONS[key].read(options[key], Path.cwd(), key)
        if "launcher" in options:
            read = Option("launcher", command, "").read
            options["launcher"] = read(options["launcher"], Path.cwd(), "launcher")
        return replace(self, options=Options({**self.options, **options}))

    def with_settings(self, settings: Settings, keys: Iterable[str] = SHARED_KEYS) -> "BackendSpec":
        """The same backend with this run's compile cache, and with these of its settings."""
        shared = Options({**self.shared, **{key: getattr(settings, key) for key in keys}})
        cache = str(settings.cache_dir), settings.cache_megabytes
        return self if self.is_source else replace(self, shared=shared, cache=cache)

    def computes_like(self, other: "BackendSpec") -> bool:
        """Whether the two are one backend under two names."""
        return replace(self, name=other.name) == other

    def to_request(self) -> dict[str, Any]:
        own = {"factory": self.factory, "origin": self.origin, "options": dict(self.options)}
        cache = dict(zip(("cache_dir", "cache_megabytes"), self.cache, strict=True))
        return {**own, "shared": dict(self.shared), **cache}


def built_in_among(classes: Iterable[str]) -> str:
    """The name of the first of these classes that is a built-in backend, or nothing."""
    names = {factory: name for name, factory in BUILT_IN.items()}
    public = (cls.replace(".iree.targets:", ".iree:") for cls in classes)
    return next((names[cls] for cls in public if cls in names), "")


def uses_tensorflow(family: str) -> bool:
    """ONNX Runtime and LiteRT run their own files without it."""
    return family == "tf_xla" or (family in CONVERTERS and bool(sys.modules.get("tensorflow")))


def _has_torch_model() -> bool:
    return "lockstep.sources.pytorch.program" in sys.modules


def family_of(built_in: str) -> str:
    return built_in.removesuffix("_arm64")


def same_backend_as(name: str, settings: Settings) -> list[str]:
    """The backend's name, and its base's if all that it adds is a launcher.

    Such a variant is its base on another machine, so it has the base's known failures.
    """
    names, variants = [name], settings.config.variants
    while (own := variants.get(names[-1])) and own.base and "launcher" in own.options:
        base = ALIASES.get(own.base, own.base)
        if base in names or own.options.keys() - set(LAUNCHER_KEYS):
            break
        names.append(base)
    return names


@functools.cache
def _plugins() -> Mapping[str, str]:
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {entry.name.lower(): entry.value for entry in found}


def known_names(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_plugins(), *settings.config.variants]))


def unaliased(name: str, settings: Settings) -> str:
    """Each name of the reference stands for the one that is true of the model."""
    is_taken = {*settings.config.variants, *_plugins()} & {NUMPY if name == TF else name}
    if name in REFERENCES and not is_taken:
        return settings.own_reference
    return ALIASES.get(name, name)


def canonical(name: str, settings: Settings, origin: str) -> str:
    """A backend's one name, however the user spelled it."""
    if not isinstance(name, str):
        raise UsageError(f"{origin}: a backend is named by text such as 'tf', not by {name!r}.")
    name = unaliased(name.strip().lower(), settings)
    if name in (NUMPY, settings.own_reference, *known_names(settings)):
        return name
    raise UsageError(f"{origin}: {unknown('backend', name, known_names(settings))}")


def canonical_names(names: Iterable[str], settings: Settings, origin: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(canonical(name, settings, origin) for name in names))


def reference_name(settings: Settings) -> str:
    origin = settings.origins.get("reference_backend", "")
    return canonical(settings.reference_backend, settings, origin)


def selected_names(settings: Settings) -> tuple[str, ...]:
    """What the user selected, or else the default."""
    origin = settings.origins.get("target_backends", "")
    default = *DEFAULT_BACKENDS, *[JAX] * settings.has_jit
    return canonical_names(settings.target_backends or default, settings, origin)


def spec_of(name: str, settings: Settings) -> BackendSpec:
    options: dict[str, Any] = {}
    on_device: dict[str, str] = {}
    python = factory = None
    chain, variants = [name], settings.config.variants
    origin = variants[name].origin if name in variants else name
    while factory is None and (variant := variants.get(chain[-1])):
        # A lockstep.toml may have had its own `jax` before that name was built in.
        if chain[-1] in BUILT_IN.keys() - {JAX} or chain[-1] in ALIASES:
            raise UsageError(f"{variant.origin}: that name is built in. Give the variant its own.")
        options = {**variant.options, **options}
        python, factory = python or variant.python, variant.factory
        on_device = {**variant.on_device, **on_device}
        if variant.base:
            base = canonical(variant.base, settings, f"{variant.origin} base")
            if base in chain:
                raise UsageError(f"{origin}: its bases form a loop: {' -> '.join([*chain, base])}.")
            chain.append(base)
    if factory is None:
        factory = {
            **dict.fromkeys([*REFERENCES, settings.own_reference], ""),
            **_plugins(),
            **BUILT_IN,
        }[chain[-1]]
    if not factory:
        if options or python:
            raise UsageError(f"{origin}: tf is TensorFlow itself, which has no options.")
        return BackendSpec(name)
    if "launcher" in options:
        # The programs are compiled here, so `python` is the device's.
        options, python = {**options, **on_device}, None
    if "iree_compile_flags" in options:
        # The run's flags come first, so that the variant's own win.
        flags = options["iree_compile_flags"]
        options["iree_compile_flags"] = [*settings.iree_compile_flags, *flags]
    if factory == BUILT_IN[JAX]:
        options = {**_as_jax_compiles_here(), **options}
    spec = BackendSpec(name, factory, python, Options(options), origin=origin)
    return spec.with_settings(settings)


def _as_jax_compiles_here() -> dict[str, Any]:
    """Until JAX is imported, only variables can have set it up, and a worker inherits those."""
    values = jax.config.values if (jax := sys.modules.get("jax")) else {}
    config = {name: values[name] for name in _JAX_CONFIG if name in values}
    return {"xla_flags": os.environ.get("XLA_FLAGS", ""), "jax_config": config}


def specs_of(
    settings: Settings, backends: Iterable[str | BackendSpec] | None = None
) -> dict[str, BackendSpec]:
    """The reference, and then these backends or else the selected ones."""
    given = [
        item
        if isinstance(item, BackendSpec)
        else spec_of(canonical(item, settings, "backends="), settings)
        for item in (selected_names(settings) if backends is None else backends)
    ]
    own = BackendSpec(unaliased(TF, settings))
    given = [own if spec == BackendSpec(TF) else spec for spec in given]
    specs = {spec.name: spec for spec in given}
    reference = specs.get(settings.reference_backend) or spec_of(reference_name(settings), settings)
    return {reference.name: reference, **specs}
