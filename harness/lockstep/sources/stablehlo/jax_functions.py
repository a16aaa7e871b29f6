"""Turns calls of `jax.jit` functions into graphs. It imports JAX only once it has met one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, frozen
from lockstep.errors import UsageError, first_line
from lockstep.model import stablehlo_programs
from lockstep.sources.tensorflow.graph import Graph, Slot
from lockstep.ir.sites import raised_at
from lockstep.sources.stablehlo import Unreadable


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


def name_of(jitted: Any) -> str:
    return str(getattr(_unwrap(jitted)[0], "__name__", "function")).strip("<>")


def functions_of(root: Any) -> dict[str, Jitted]:
    """Those of a dict or an object. A function on its own has its name, and is also `__call__`."""
    if is_jitted(root):
        return dict.fromkeys([name_of(root), "__call__"], Jitted(root))
    if isinstance(root, dict):
        return {str(name): Jitted(value) for name, value in root.items() if is_jitted(value)}
    names = (name for name in dir(root) if is_jitted(inspect.getattr_static(root, name, None)))
    return {name: Jitted(getattr(root, name)) for name in names}


@dataclass(frozen=True)
class PyTree:
    """The structure of a result."""

    definition: Any
    dtypes: Sequence[Any]

    def pack(self, flat: Sequence[Any]) -> Any:
        import jax

        leaves = (
            jax.random.wrap_key_data(value, impl=dtype._impl) if _is_key(dtype) else value
            for value, dtype in zip(flat, self.dtypes, strict=True)
        )
        return self.definition.unflatten(leaves)


@dataclass(frozen=True)
class _Exported:
    jaxpr: Any
    """Kept so that its id is never reused."""
    graph: Graph
    kept: Sequence[int]
    """The leaves that the program takes. JAX leaves out those that it does not use."""
    structure: PyTree


class Jitted:
    """A `jax.jit` function, which is exported once for each time that JAX traces it."""

    def __init__(self, function: Any) -> None:
        self.python_function = function
        self._jitted, self._args, self._kwargs = _unwrap(function)
        self._exported: dict[int, _Exported] = {}

    def bind(
        self,
        label: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        graph_of: Callable[[Any], Graph],
    ) -> tuple[Graph, tuple[Array, ...], PyTree]:
        """`graph_of` makes the graph of a concrete function."""
        args, kwargs = (*self._args, *args), {**self._kwargs, **kwargs}
        try:
            jaxpr = self._jitted.trace(*args, **kwargs).jaxpr
            leaves = self._leaves(args, kwargs)
            is_new = id(jaxpr) not in self._exported
            made = is_new and self._export(args, kwargs)
        except Exception as error:
            raise UsageError(
                f"JAX cannot export {label}{raised_at(error)}: {_why(error)}"
            ) from None
        if made:
            names = [leaves[index][0] for index in made.module_kept_var_idx]
            function = _as_function(label, made, dict(self._jitted._jit_info.compiler_options_kvs))
            graph = _with_paths(graph_of(function), names, made.out_tree)
            structure = PyTree(made.out_tree, [aval.dtype for aval in made.out_avals])
            self._exported[id(jaxpr)] = _Exported(jaxpr, graph, made.module_kept_var_idx, structure)
        found = self._exported[id(jaxpr)]
        pairs = zip(found.kept, found.program.arguments, strict=True)
        flat = tuple(_as_array(leaves[index][1], spec) for index, spec in pairs)
        return found.program, flat, found.structure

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


def _as_function(label: str, exported: Any, compiler_options: Mapping[str, Any]) -> Any:
    options = json.dumps(compiler_options, default=lambda level: level.value)
    try:
        if len(exported.mlir_module_serialized) > stablehlo_programs.MAX_BYTES:
            limit = stablehlo_programs.MAX_BYTES >> 20
            raise Unreadable(f"It holds over {limit} MiB of constants. Pass them as arguments.")
        return stablehlo_programs.as_function(
            exported.mlir_module_serialized, compiler_options=options * bool(compiler_options)
        )
    except Unreadable as error:
        raise UsageError(f"Cannot run the StableHLO of {label}. {error}") from None


def _with_paths(graph: Graph, arguments: Sequence[str], results: Any) -> Graph:
    import jax

    pairs = zip(graph.arguments, arguments, strict=True)
    slots = tuple(Slot("argument", dataclasses.replace(spec, name=name)) for spec, name in pairs)
    numbered = results.unflatten(range(results.num_leaves))
    paths = tuple(f"out{_path(keys)}" for keys, _ in jax.tree.leaves_with_path(numbered))
    return dataclasses.replace(graph, slots=slots, outputs=paths, find_sites=dict)


def _path(keys: Sequence[Any]) -> str:
    """As `arguments.leaves` writes it: `["dense"].kernel[0]`."""
    texts = ((key, getattr(key, "key", None)) for key in keys)
    return "".join(
        f"[{json.dumps(text, ensure_ascii=False)}]" if isinstance(text, str) else str(key)
        for key, text in texts
    )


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
