"""Builds modules out of the ops of others. The ops stay as they are, with their locations."""

from __future__ import annotations

import dataclasses
import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from lockstep.arrays import Array, Spec, is_uniform, write_mlir_literal
from lockstep.ir.ops import Site
from lockstep.sources.stablehlo import Unreadable, modules
from lockstep.sources.stablehlo.instructions import CONTROL_FLOW, IOTA, SLICE, Instruction
from lockstep.sources.stablehlo.modules import Module, Operation, body_of, children


class Assembly:
    """A slice, built one op at a time. Use it while `editing` the module that the ops are from."""

    def __init__(self, arguments: Sequence[Spec]) -> None:
        self._module = ir.Module.create().operation
        self._module.attributes["sym_name"] = ir.StringAttr.get(SLICE)
        self._main = func.FuncOp("main", ([*map(_type, arguments)], []), ip=_end_of(self._module))
        self.arguments = list(self._main.add_entry_block().arguments)
        self._end = _end_of(self._main.operation)

    def constant(self, value: Array) -> Any:
        shown = value.reshape(-1)[:1].reshape(()) if is_uniform(value) else value
        write_mlir_literal(literal := io.StringIO(), shown)
        typed = f"dense<{literal.getvalue()}> : {modules.type_text(Spec.of('', value))}"
        # The bindings cannot hold a complex attribute, so the whole op is parsed.
        constant = ir.Operation.parse(f"%0 = stablehlo.constant {typed} loc(unknown)").operation
        return constant.clone(self._end).operation.result

    def add(
        self,
        own: Instruction,
        inputs: Sequence[Any],
        results: Sequence[Spec],
        name: str = "",
        site: Site | None = None,
    ) -> list[Any]:
        """The `inputs` and `results` may have other shapes than the op's own.

        With a `name`, that and the `site` replace its location, which may hold a whole stack.
        """

        def part(other: Instruction) -> Any:
            value = other.operation.clone(self._end).operation.result
            value.owner.location = ir.Location.unknown()
            if other.type == IOTA:
                shape = modules.spec_of(inputs[0]).shape
                value.set_type(_type(dataclasses.replace(other.results[0].spec, shape=shape)))
            return value

        given, positions = iter(inputs), range(len(own.operation.operands))
        operands = [part(own.held[at]) if at in own.held else next(given) for at in positions]
        outside = {value: next(given) for value in own.captured}
        passed_on = list(outside.values())
        outside.update({value: part(other) for value, other in own.captured_constants.items()})
        clone = own.operation.clone(self._end).operation
        for at, value in enumerate(operands):
            clone.operands[at] = value
        for inner in modules.walk(clone):
            for at, value in enumerate(inner.operands):
                inner.operands[at] = outside.get(value, value)
        for value, spec in zip(clone.results, results, strict=False):
            value.set_type(_type(spec))
        roots = [clone, *_copy_callees(clone, own.operation, self._module)]
        if name:
            line = ir.Location.file(site.file, site.line, 1) if site else None
            inside = (inner for root in roots for inner in (root, *modules.walk(root)))
            for operation in [clone] if own.type in CONTROL_FLOW else inside:
                operation.location = ir.Location.name(name, line)
                for block in (block for region in operation.regions for block in region.blocks):
                    for argument in block.arguments:
                        argument.set_location(ir.Location.unknown())
        return [*clone.results, *passed_on][: len(results)]

    def text(self, results: Sequence[Any]) -> str:
        """The arguments of `main` get no location, so that a backend can embed weights for them."""
        func.ReturnOp(list(results), ip=self._end)
        types = ([value.type for value in side] for side in (self.arguments, results))
        self._main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        try:
            self._module.verify()
        except ir.MLIRError:
            raise Unreadable("Its ops do not take these shapes.") from None
        return modules.text_of(self._module).replace("> loc(unknown)", ">")


def _type(spec: Spec) -> Any:
    return ir.Type.parse(modules.type_text(spec))


def _end_of(operation: Operation) -> Any:
    return ir.InsertionPoint(body_of(operation))


def alone(
    own: Instruction,
    arguments: Sequence[Spec],
    results: Sequence[Spec],
    name: str = "",
    site: Site | None = None,
) -> str:
    """A module of this one op."""
    with modules.editing(own.operation):
        module = Assembly(arguments)
        return module.text(module.add(own, module.arguments, results, name, site))


def custom_call_alone(call: Operation) -> str:
    """A module of this one custom call, whatever its types are."""
    with modules.editing(call):
        module = ir.Module.create().operation
        types = [value.type for value in call.operands], [value.type for value in call.results]
        body = func.FuncOp("main", types, ip=ir.InsertionPoint(body_of(module))).add_entry_block()
        clone = call.clone(ir.InsertionPoint(body)).operation
        for at, value in enumerate(body.arguments):
            clone.operands[at] = value
        func.ReturnOp([*clone.results], ip=ir.InsertionPoint(body))
        _copy_callees(clone, call, module)
        return modules.text_of(module)


def _symbols(operation: Operation) -> list[str]:
    """The functions that an op, and those inside it, refer to."""
    found = []
    for inner in (operation, *modules.walk(operation)):
        for key in ("callee", "decomposition", "called_computations"):
            if key in inner.attributes:
                attr = inner.attributes[key]
                found += [ref.value for ref in (attr if isinstance(attr, ir.ArrayAttr) else [attr])]
    return found


def _copy_callees(user: Operation, original: Operation, module: Module) -> list[Operation]:
    """Returns the functions that the module did not have yet."""
    if not (pending := _symbols(user)):
        return []
    while original.parent:
        original = original.parent.operation
    functions, had, copies = modules.functions_of(original), set(modules.functions_of(module)), []
    while pending:
        if (name := pending.pop(0)) not in had:
            had.add(name)
            copies.append(functions[name].clone(_end_of(module)).operation)
            modules.set_visibility(copies[-1], "private")
            pending += _symbols(copies[-1])
    return copies


def fill_in(text: str, parts: Mapping[str, Callable[[], bytes]]) -> str:
    """Replaces each custom call that has a target in `parts` with the body of that module."""
    context = modules.new_context()
    module = modules.read(text.encode(), context=context)
    with modules.editing(module):
        _remove_copies(module)
        taken, numbers = set(modules.functions_of(module)), itertools.count(1)
        for call in [op for op in modules.walk(module) if modules.call_target(op) in parts]:
            part = modules.read(parts[modules.call_target(call)](), context=context)
            functions = modules.functions_of(part)
            main = body_of(functions.pop("main"))
            for name, function in functions.items():
                own = name
                while own in taken or (own != name and own in functions):
                    own = f"{name}_{next(numbers)}"
                taken.add(own)
                modules.rename(part, function, own)
            for function in functions.values():
                modules.set_visibility(function, "private")
                body_of(module).append(function)
            for argument, operand in zip(main.arguments, call.operands, strict=True):
                argument.replace_all_uses_with(operand)
            *operations, last = children(main)
            for operation in operations:
                operation.move_before(call)
            results = list(last.operands)
            last.erase()
            _replace(call, results)
        for argument in body_of(modules.functions_of(module)["main"]).arguments:
            argument.set_location(ir.Location.unknown())
        module.verify()
        return modules.text_of(module)


def _remove_copies(module: Module) -> None:
    """TensorFlow's export passes each argument and result through a reshape that does nothing."""
    for operation in modules.walk(module):
        if operation.name in ("stablehlo.reshape", "stablehlo.convert"):
            if operation.operands[0].type == operation.result.type:
                _replace(operation, [operation.operands[0]])


def _replace(operation: Operation, values: Sequence[Any]) -> None:
    if any(isinstance(result.type, ir.TupleType) for result in operation.results):
        for user in [use.owner.operation for use in operation.result.uses]:
            _replace(user, [values[user.attributes["index"].value]])
    else:
        for result, value in zip(operation.results, values, strict=True):
            result.replace_all_uses_with(value)
    operation.erase()
