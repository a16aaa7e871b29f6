"""Turns calls of `jax.jit` functions into programs. It imports JAX only once it has met one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, frozen
from lockstep.errors import UsageError, first_line
from lockstep.ir.models import Binding, Function
from lockstep.ir.program import Program, Slot, key_path
from lockstep.ir.sites import raised_at
from lockstep.sources.stablehlo import Unreadable, files


def _unwrap(value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """What a method or a `functools.partial` calls, and the arguments that it adds."""
    if inspect.ismethod(value):
        return value.__func__, (value.__self__,), {}
    if isinstance(value, functools.partial):
        inner, args, kwargs = _unwrap(value.func)
        return inner, (*args, *value.args), {**kwargs, **value.keywords}
    return value, (), {}


def is_jitted(value: Any) -> bool:
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return type(_unwrap(value)[0]).__name__ == "PjitFunction"


@dataclass(frozen=True)
class _Exported:
    jaxpr: Any
    """Kept so that its id is never reused."""
    binding: Binding
    kept: Sequence[int]
    """The leaves that the program takes. JAX leaves out those that it does not use."""


class Jitted(Function):
    """A `jax.jit` function, which is exported once for each time that JAX traces it."""

    format, is_jit = "stablehlo", True

    def __init__(self, function: Any, is_served: bool = True) -> None:
        self._function, self.is_served = function, is_served
        self._jitted, self._args, self._kwargs = _unwrap(function)
        self.name = str(getattr(self._jitted, "__name__", "function")).strip("<>")
        self._exported: dict[int, _Exported] = {}
        self._lock = threading.Lock()

    @property
    def parameters(self) -> Sequence[str]:
        return list(inspect.signature(self._function).parameters)

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        args, kwargs = (*self._args, *args), {**self._kwargs, **kwargs}
        with self._lock:
            try:
                jaxpr = self._jitted.trace(*args, **kwargs).jaxpr
                leaves = self._leaves(args, kwargs)
                made = id(jaxpr) not in self._exported and self._export(args, kwargs)
            except Exception as error:
                raise UsageError(
                    f"JAX cannot export {label}{raised_at(error)}: {_why(error)}"
                ) from None
            if made:
                kept = made.module_kept_var_idx
                program = self._program(label, made, [leaves[index][0] for index in kept])
                pack = functools.partial(_pack, made.out_tree, [a.dtype for a in made.out_avals])
                self._exported[id(jaxpr)] = _Exported(jaxpr, Binding(program, pack=pack), kept)
        found = self._exported[id(jaxpr)]
        pairs = zip(found.kept, found.binding.program.arguments, strict=True)
        flat = tuple(_as_array(leaves[index][1], spec) for index, spec in pairs)
        return dataclasses.replace(found.binding, args=flat)

    def _program(self, label: str, exported: Any, arguments: Sequence[str]) -> Program:
        import jax

        try:
            if len(exported.mlir_module_serialized) > files.MAX_BYTES:
                limit = files.MAX_BYTES >> 20
                raise Unreadable(f"It holds over {limit} MiB of constants. Pass them as arguments.")
            program = files.program_of(exported.mlir_module_serialized)
        except Unreadable as error:
            raise UsageError(f"Cannot run the StableHLO of {label}. {error}") from None
        pairs = zip(program.arguments, arguments, strict=True)
        numbered = exported.out_tree.unflatten(range(exported.out_tree.num_leaves))
        options = dict(self._jitted._jit_info.compiler_options_kvs)
        named = dataclasses.replace(
            program,
            name=label,
            slots=tuple(Slot("argument", dataclasses.replace(s, name=n)) for s, n in pairs),
            outputs=tuple(f"out{_path(keys)}" for keys, _ in jax.tree.leaves_with_path(numbered)),
            compiler_options=json.dumps(options, default=lambda level: level.value) * bool(options),
        )
        vars(named)["inside"] = program.inside  # It has been parsed already.
        return named

    def _export(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """JAX refuses to export a custom call that a later jaxlib may lack. This one runs now."""
        import jax

        from lockstep.sources.stablehlo import modules

        export = functools.partial(jax.export.export, self._jitted, platforms=["cpu"])
        try:
            return export()(*args, **kwargs)
        except ValueError as error:
            if "custom calls" not in str(error):
                raise
        lowered = self._jitted.trace(*args, **kwargs).lower(lowering_platforms=("cpu",))
        targets = set(map(modules.call_target, modules.walk(lowered.compiler_ir().operation)))
        allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in targets - {""}]
        return export(disabled_checks=allowed)(*args, **kwargs)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The path and the value of each leaf that is not static, in JAX's order."""
        import jax

        info = self._jitted._jit_info
        static = {
            number % len(args) for number in info.static_argnums if args and number < len(args)
        }
        parameters = info.fun_signature.parameters.values() if info.fun_signature else ()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{index}]" for index in range(len(args) - len(names))]
        named = [(names[at], value) for at, value in enumerate(args) if at not in static]
        named += [(key, kwargs[key]) for key in sorted(kwargs) if key not in info.static_argnames]
        trees = ((name, jax.tree.leaves_with_path(value)) for name, value in named)
        return [(name + _path(keys), leaf) for name, tree in trees for keys, leaf in tree]


def _why(error: Exception) -> str:
    if isinstance(error, NotImplementedError) and "host_callback" in str(error):
        return (
            "it calls back into Python, as jax.debug.print does. No backend can. Remove the call."
        )
    return first_line(error)


def _path(keys: Sequence[Any]) -> str:
    """Such as `["dense"].kernel[0]`."""
    texts = ((key, getattr(key, "key", None)) for key in keys)
    return "".join(key_path(text) if isinstance(text, str) else str(key) for key, text in texts)


def _is_key(dtype: Any) -> bool:
    import jax

    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _as_array(leaf: Any, spec: Spec) -> Array:
    """A copy in the type that JAX takes it in, which for float64 is float32 by default."""
    import jax

    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise UsageError(f"{spec.name} is a ShapeDtypeStruct, which has no values. Pass an array.")
    value = jax.random.key_data(leaf) if _is_key(getattr(leaf, "dtype", None)) else leaf
    return frozen(np.array(value, dtype_named(spec.dtype)))


def _pack(tree: Any, dtypes: Sequence[Any], flat: Sequence[Any]) -> Any:
    import jax

    return tree.unflatten(
        jax.random.wrap_key_data(value, impl=dtype._impl) if _is_key(dtype) else value
        for value, dtype in zip(flat, dtypes, strict=True)
    )
