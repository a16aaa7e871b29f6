"""Parses StableHLO modules with MLIR's bindings, and gives them fixed shapes."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo
from packaging.version import Version

from lockstep.arrays import Spec
from lockstep.errors import first_line
from lockstep.sources.stablehlo import BYTECODE, Unreadable, target_version

Module = Any
Operation = Any
Value = Any
Shape = tuple[int, ...]

ELEMENT_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}

MAX_BRACKETS = 250

_SMALL_BYTES = 1 << 16
_WRAPPED_MAIN = "_wrapped_jax_export_main"
_SHARDING_CALLS = frozenset({"LayoutConstraint", "Sharding", "annotate_device_placement"})

_lock = threading.RLock()


def new_context() -> Any:
    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    context.enable_multithreading(False)  # Threads would not survive a fork.
    for dialect in (chlo, sdy, stablehlo):
        dialect.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    return context


_shared_context = functools.cache(new_context)


def context_for(size: int) -> Any:
    """A context takes milliseconds to make, and keeps each constant for as long as it lives."""
    return _shared_context() if size < _SMALL_BYTES else new_context()


@contextlib.contextmanager
def editing(owner: Module | Operation) -> Iterator[None]:
    """Ops, types and attributes are made inside this. MLIR's objects are not safe to share."""
    with _lock, owner.context, ir.Location.unknown():
        yield


def read(data: bytes, file: str = "", context: Any = None) -> Module:
    """Text, bytecode or a portable artifact. The ops of a text get `file` as their location."""
    context = context or context_for(len(data))
    if (wanted := target_version(data)) and wanted > Version(version()):
        raise Unreadable(
            f"It is StableHLO {wanted}, and the installed jaxlib reads up to {version()}. "
            f"Serialise it again with the target version {version()}, or upgrade jax."
        )
    with _lock, context, ir.Location.unknown():
        try:
            if wanted:
                with native_errors():
                    return _jax.mlir.deserialize_portable_artifact(data, context).operation
            if data.startswith(BYTECODE):
                return ir.Module.parse(data).operation
            _refuse_deep_nesting(data)
            text = data.decode(errors="replace")
            if file:
                with contextlib.suppress(ir.MLIRError):
                    parsed = ir.Operation.parse(text, source_name=file).operation
                    if parsed.name == "builtin.module":
                        return parsed
                    (module := ir.Module.create()).body.append(parsed)
                    module.operation.verify()
                    return module.operation
                # Several functions with no `module` around them. The line numbers stay the same.
                with contextlib.suppress(ir.MLIRError):
                    ir.Module.parse(text)
                    return ir.Operation.parse(f"module {{{text}\n}}", source_name=file).operation
            return ir.Module.parse(text).operation
        except ir.MLIRError as error:
            raise Unreadable(_malformed(error, data.startswith(BYTECODE))) from None
        except Unreadable as error:
            if not wanted:
                raise
            raise Unreadable(f"Its bytecode is damaged ({error}). Copy it again.") from None


def _refuse_deep_nesting(text: bytes) -> None:
    """MLIR's parser calls itself for each bracket, until it overflows the stack."""
    code = re.sub(rb'"[^"\n]*"|//[^\n]*|->', b"", text)
    others = bytes(set(range(256)) - set(b"([{<>}])"))
    steps = code.translate(bytes.maketrans(b"([{<>}])", b"\1" * 4 + b"\xff" * 4), others)
    if np.frombuffer(steps, np.int8).cumsum().max(initial=0) > MAX_BRACKETS:
        raise Unreadable(f"Its brackets are nested more than {MAX_BRACKETS} deep.")


def version() -> str:
    return str(stablehlo.get_current_version())


def _malformed(error: Any, is_bytecode: bool) -> str:
    first = next(iter(error.error_diagnostics), None)
    text = first_line(first.message if first else error)[:300]
    if is_bytecode:
        return (
            f"Its bytecode is damaged, or from another MLIR ({text}). Copy it again, or write it "
            "as text or as a portable artifact."
        )
    where = ""
    with contextlib.suppress(ValueError, AttributeError):
        where = f"Line {ir.FileLineColLoc(first and first.location).start_line}: "
    if "is unknown" in text or "unregistered operation" in text:
        return (
            f"{where}{text}. It is misspelt, of another dialect, or newer than StableHLO "
            f"{version()}, which the installed jaxlib reads."
        )
    return f"It is not valid StableHLO. {where}{text}"


@contextlib.contextmanager
def native_errors() -> Iterator[None]:
    """Turns a failure of native code into `Unreadable`, and keeps MLIR from printing it."""
    told: list[str] = []

    def note(diagnostic: Any) -> bool:
        told.append(str(diagnostic.message))
        return True

    with ir.Context.current.attach_diagnostic_handler(note):
        try:
            yield
        except (RuntimeError, ValueError, ir.MLIRError) as error:
            found = [item.message for item in getattr(error, "error_diagnostics", ())]
            raise Unreadable(first_line([*found, *told, error][0])[:400]) from None


def text_of(module: Module, with_locations: bool = True) -> str:
    with _lock:
        return str(module.get_asm(enable_debug_info=with_locations))


def bytecode_of(module: Module) -> bytes:
    with _lock:
        module.write_bytecode(data := io.BytesIO())
    return data.getvalue()


def children(block: Any) -> list[Operation]:
    return [child.operation for child in block.operations]


def body_of(operation: Operation) -> Any:
    return operation.regions[0].blocks[0]


def walk(operation: Operation) -> Iterator[Operation]:
    """Every op inside this one. The caller may erase each that has no regions."""
    for region in operation.regions:
        for block in region.blocks:
            for child in children(block):
                yield from walk(child)
                yield child


def functions_of(module: Module) -> dict[str, Operation]:
    found = (child for child in children(body_of(module)) if child.name == "func.func")
    return {function.attributes["sym_name"].value: function for function in found}


def entry_points(module: Module) -> list[str]:
    """`main`, or else each public function."""
    functions = {name: f for name, f in functions_of(module).items() if f.regions[0].blocks}
    return ["main"] if "main" in functions else [n for n, f in functions.items() if is_public(f)]


def is_public(function: Operation) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def returns_values(function: Operation) -> bool:
    return bool(function.attributes["function_type"].value.results)


def refuse_other_dialects(module: Module) -> None:
    for operation in walk(module):
        if not operation.name.startswith(("stablehlo.", "chlo.", "func.", "sdy.")):
            raise Unreadable(f"It has the op {operation.name}, which is not StableHLO.")


def rename(module: Module, function: Operation, name: str) -> None:
    before = function.attributes["sym_name"].value
    ir.SymbolTable.set_symbol_name(function, name)
    for user in functions_of(module).values():
        ir.SymbolTable.replace_all_symbol_uses(before, name, user)


def set_visibility(function: Operation, visibility: str) -> None:
    function.attributes["sym_visibility"] = ir.StringAttr.get(visibility)


def make_main(module: Module, name: str) -> None:
    """Makes this function `main`, and the only public one."""
    with editing(module):
        if name != "main" and (declared := functions_of(module).get("main")):
            rename(module, declared, "declared_main")
        for other, function in functions_of(module).items():
            set_visibility(function, "public" if other == name else "private")
        rename(module, functions_of(module)[name], "main")


def spec_of(value: Value, name: str = "") -> Spec:
    tensor = value.type
    if isinstance(tensor, ir.TupleType):
        raise Unreadable(f"It has a value of the type {tensor}. Pass its parts one by one.")
    is_tensor = isinstance(tensor, ir.RankedTensorType)
    if not (dtype := is_tensor and _DTYPES.get(str(tensor.element_type))):
        raise Unreadable(
            f"It has a value of the type {tensor}. Lockstep takes tensors of a known rank, whose "
            f"elements are {', '.join(_DTYPES)}."
        )
    return Spec(name, dtype, tuple(size if size >= 0 else None for size in tensor.shape))


def sizes_of(spec: Spec) -> Shape:
    """The shape, with 0 for an open dimension."""
    return tuple(size or 0 for size in spec.shape or ())


def type_text(spec: Spec) -> str:
    sizes = "".join(f"{'?' if size is None else size}x" for size in spec.shape or ())
    return f"tensor<{sizes}{ELEMENT_TYPES[spec.dtype]}>"


def _name_of(argument: Value, module: Module) -> str:
    """With open dimensions, JAX's `main` only checks them. The function it calls has the names."""
    places = [argument.location]
    for use in () if isinstance(argument.location, ir.NameLoc) else argument.uses:
        call = use.owner.operation
        if call.name == "func.call" and call.attributes["callee"].value == _WRAPPED_MAIN:
            blocks = functions_of(module)[_WRAPPED_MAIN].regions[0].blocks
            places += [block.arguments[use.operand_number].location for block in blocks]
    return next((place.name_str for place in places if isinstance(place, ir.NameLoc)), "")


def signature(module: Module, function: str = "main") -> tuple[list[Spec], list[Spec]]:
    """The arguments, under the names that JAX gave them if it did, and the results."""
    if function not in entry_points(module):
        raise Unreadable(f"It has no function called {function}.")
    body = body_of(functions_of(module)[function])
    names = [_name_of(argument, module) for argument in body.arguments]
    if len(set(names) - {""}) < len(names):
        names = [f"arg{index}" for index in range(len(names))]
    arguments = [spec_of(*pair) for pair in zip(body.arguments, names, strict=True)]
    return arguments, [spec_of(value) for value in children(body)[-1].operands]


def is_dynamic(module: Module) -> bool:
    arguments = body_of(functions_of(module)["main"]).arguments
    types = [value.type for value in arguments]
    types += (result.type for operation in walk(module) for result in operation.results)
    return any(isinstance(t, ir.ShapedType) and not t.has_static_shape for t in types)


def with_shapes(module: Module, arguments: Sequence[Spec]) -> Module:
    """A copy whose arguments have these types, and in which every shape is fixed."""
    copy = read(bytecode_of(module))
    types = ", ".join(map(type_text, arguments))
    if arguments:
        run_passes(copy, f"stablehlo-refine-arguments{{types='{types}'}}")
    with editing(copy), native_errors():
        return read(_jax.mlir.refine_polymorphic_shapes(bytecode_of(copy)))


def run_passes(module: Module, pipeline: str) -> None:
    with editing(module), native_errors():
        _register_passes()
        passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module)


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


def choose_platform(module: Module, index: int) -> None:
    """A module for several platforms takes the number of one as its first argument."""
    main = functions_of(module)["main"]
    with editing(module), ir.InsertionPoint.at_block_begin(body := body_of(main)):
        first = body.arguments[0]
        number = np.array(index, spec_of(first).dtype)
        first.replace_all_uses_with(stablehlo.constant(ir.DenseElementsAttr.get(number)))
        body.erase_argument(0)
        kind, attributes = main.attributes["function_type"].value, main.attributes
        attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get(list(kind.inputs)[1:], kind.results)
        )
        if "arg_attrs" in attributes:
            attributes["arg_attrs"] = ir.ArrayAttr.get(list(attributes["arg_attrs"])[1:])


def call_target(operation: Operation) -> str:
    is_custom = operation.name == "stablehlo.custom_call"
    return str(operation.attributes["call_target_name"].value) if is_custom else ""


def remove_sharding(module: Module) -> bool:
    """Removes the annotations that place tensors on devices, and returns whether there were any.

    They change no value, and IREE cannot parse them. JAX adds one for every random key.
    """
    found = False
    with editing(module):
        for operation in walk(module):
            is_constraint = operation.name in ("sdy.sharding_constraint", "sdy.reshard")
            if is_constraint or call_target(operation) in _SHARDING_CALLS:
                operation.result.replace_all_uses_with(operation.operands[0])
            elif operation.name != "sdy.mesh":
                found |= _remove_sharding_attributes(operation.attributes)
                continue
            operation.erase()
            found = True
    return found


def _remove_sharding_attributes(attributes: Any) -> bool:
    found, key = False, "sdy.sharding"
    if key in attributes:
        del attributes[key]
        found = True
    for name in (name for name in ("arg_attrs", "res_attrs") if name in attributes):
        if any(key in own for own in attributes[name]):
            kept = ({a.name: a.attr for a in own if a.name != key} for own in attributes[name])
            attributes[name] = ir.ArrayAttr.get([*map(ir.DictAttr.get, kept)])
            found = True
    return found
