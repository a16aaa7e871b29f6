"""Gets arrays out of MLIR: a constant's value, and the reference interpreter's results."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.sources.stablehlo import Invalid
from lockstep.sources.stablehlo.modules import (
    Operation,
    context_for,
    editing,
    native_errors,
    read,
    sizes_of,
    spec_of,
    text_of,
    type_text,
)


def constant_of(operation: Operation) -> Array:
    """The value of a constant op."""
    spec = spec_of(operation.result)
    dtype, shape = dtype_named(spec.dtype), sizes_of(spec)
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return np.array(memoryview(operation.attributes["value"]), dtype).reshape(shape)
    # The bindings give no buffer for bfloat16, float8 and complex numbers, or for a resource.
    with editing(operation):
        printed = operation.get_asm(use_local_scope=False, assume_verified=True)
    if "dense_resource" in printed[:200]:
        return _resource(operation, spec)
    if "dense<" not in printed[:200]:
        raise Invalid("It has a sparse constant, which XLA does not take. Write it as dense<>.")
    literal = printed.partition("dense<")[2].partition(">")[0]
    if literal.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(literal[3:-1]), dtype).reshape(shape)
    if not literal:
        return np.zeros(shape, dtype)
    listed = Spec("", spec.dtype, spec.shape if literal.startswith("[") else ())
    line = f"%0 = stablehlo.constant dense<{literal}> : {type_text(listed)}"
    (value,) = evaluate([line], ["%0"], [listed])
    return np.array(np.broadcast_to(value, shape))


def _resource(operation: Operation, spec: Spec) -> Array:
    """MLIR prints a resource's bytes after the op, behind four bytes that give their alignment."""
    with editing(operation):
        module = ir.Module.create()
        operation.clone(ir.InsertionPoint(module.body))
        digits = text_of(module.operation, False).partition('"0x')[2].partition('"')[0]
    if not digits:
        raise Invalid("Its weights were left out when it was printed. Print it whole.")
    data, dtype, shape = bytes.fromhex(digits[8:]), dtype_named(spec.dtype), sizes_of(spec)
    if len(data) != dtype.itemsize * math.prod(shape):
        raise Invalid(
            f"It is not valid StableHLO. A resource of {len(data)} bytes is no {spec.type}."
        )
    return np.frombuffer(data, dtype).reshape(shape)


def evaluate(
    lines: Sequence[str], names: Sequence[str], specs: Sequence[Spec], others: str = ""
) -> list[Array]:
    """Runs lines of StableHLO on its reference interpreter, and returns the named values.

    `others` has the functions that the lines call. Results come back as raw bits, for the same
    reason as in `constant_of`.
    """
    lines, returned = list(lines), {}
    for number, (name, spec) in enumerate(zip(names, specs, strict=True)):
        dtype, parts = dtype_named(spec.dtype), [name]
        if dtype.kind == "c":
            real = Spec("", f"float{4 * dtype.itemsize}", spec.shape)
            for part in ("real", "imag"):
                types = f"({type_text(spec)}) -> {type_text(real)}"
                lines.append(f"%{part}{number} = stablehlo.{part} {name} : {types}")
                returned[f"%{part}{number}"] = type_text(real)
            continue
        bits = Spec("", "bool" if dtype.kind == "b" else f"uint{8 * dtype.itemsize}", spec.shape)
        types = f"({type_text(spec)}) -> {type_text(bits)}"
        lines.append(f"%bits{number} = stablehlo.bitcast_convert {parts[0]} : {types}")
        returned[f"%bits{number}"] = type_text(bits)
    types = ", ".join(returned.values())
    lines.append(f"return {', '.join(returned)} : {types}")
    text = "\n".join([f"func.func @main() -> ({types}) {{", *lines, "}", others])
    with editing(empty := read(b"", context=context_for(len(text)))), native_errors():
        module = ir.Module.parse(text, empty.context)
        raw = (np.array(item) for item in stablehlo.eval_module(module, []))
        results = []
        for spec in specs:
            dtype, value = dtype_named(spec.dtype), next(raw)
            value = np.stack([value, next(raw)], -1) if dtype.kind == "c" else value
            results.append(value.reshape(-1).view(dtype).reshape(sizes_of(spec)))
        return results
