"""Cuts, exports, saves and loads graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from tensorflow.core.framework import function_pb2

from lockstep.arrays import Array, Spec
from lockstep.ir.ops import Access, Block, Constant, Role, Site
from lockstep.ir.program import (
    OPEN_STABLEHLO,
    SAVED_MODEL,
    STABLEHLO,
    Export,
    Exported,
    ExportError,
    Program,
    Slot,
    Values,
)
from lockstep.sources import stablehlo
from lockstep.sources.converted import Types
from lockstep.sources.stablehlo.program import StableHloProgram
from lockstep.sources.tensorflow import exported_module, functions, lowering, modules, saving
from lockstep.sources.tensorflow.functions import MAIN, PREFIX, FunctionDef, type_enum
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.ops import TfOp
from lockstep.sources.tensorflow.reduced_code import ReducedCode


@dataclass(frozen=True, eq=False)
class TensorFlowProgram(Graph):
    forms: ClassVar[tuple[str, ...]] = STABLEHLO, OPEN_STABLEHLO, SAVED_MODEL

    def cut(self, block: Block, **fields: Any) -> Program:
        main = _function_of(block, fields["slots"])
        own, renamed = functions.canonical_functions(main, self.functions.__getitem__)

        def find_sites() -> dict[tuple[str, str], Site]:
            inner = ((f, node, site) for (f, node), site in self.sites.items() if f != MAIN)
            sites = {(renamed[f], node): site for f, node, site in inner if f in renamed}
            return sites | {(MAIN, op.name): op.site for op, *_ in block.nodes if op.site}

        return TensorFlowProgram(**fields, functions=own, find_sites=find_sites)

    def export(self, request: Export) -> Exported:
        if request.form == STABLEHLO:
            return lowering.lower(self, request.values, request.baked)
        write = lowering.save_for_shapes if request.form == SAVED_MODEL else lowering.import_dynamic
        return write(self, request.values, request.fed, request.folder)

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        return {"weights_as_inputs": saving.save_complete(self, values, folder)}

    def run_stablehlo(
        self,
        runner: Literal["xla", "interpreter"],
        text: str,
        inputs: Sequence[Array],
        outputs: Any,
    ) -> Sequence[Array]:
        if runner == "xla":
            return exported_module.run_on_xla(text, inputs, outputs)
        from lockstep.sources.stablehlo import other_runners

        return other_runners.on_reference_interpreter(text, inputs)

    def reproducer(self, folder: Path, values: Values, embeds_weights: bool) -> ReducedCode:
        return ReducedCode(folder, self, values, embeds_weights)


def _new_function(arguments: Sequence[str], slots: Sequence[Slot]) -> FunctionDef:
    function = function_pb2.FunctionDef()
    function.signature.name, function.signature.is_stateful = MAIN, True
    for name, slot in zip(arguments, slots, strict=True):
        dtype = "resource" if slot.kind == "variable" else slot.spec.dtype
        function.signature.input_arg.add(name=name, type=type_enum(dtype))
    return function


def _function_of(block: Block, slots: Sequence[Slot]) -> FunctionDef:
    """An op that takes a variable waits for the last one that took it."""
    function = _new_function(block.arguments, slots)
    names, last_user = {name: name for name in block.arguments}, dict[str, str]()
    specs = {name: slot.spec for name, slot in zip(block.arguments, slots, strict=True)}
    types = {argument.name: argument.type for argument in function.signature.input_arg}
    variables = {
        name for name, s in zip(block.arguments, slots, strict=True) if s.kind == "variable"
    }
    for op, inputs, outputs in block.nodes:
        given = [names[name] for name in inputs]
        given += [f"^{last_user[name]}" for name in inputs if name in last_user]
        last_user.update(dict.fromkeys(variables.intersection(inputs), op.name))
        if isinstance(op, Constant):
            functions.add_constant(function, op.name, op.value)
            specs[outputs[0]] = Spec.of("", op.value)
        elif isinstance(op, Access) and op.role is Role.WRITE:
            dtype = type_enum(op.input_types[1])
            functions.add_node(function, op.name, "AssignVariableOp", given, dtype=dtype)
        elif isinstance(op, Access):
            dtype = type_enum(op.output_types[0])
            functions.add_node(function, op.name, "ReadVariableOp", given, dtype=dtype)
            function.control_ret[op.name] = op.name
            function.signature.control_output.append(op.name)
        elif isinstance(op, TfOp):
            attrs = {key: attr for key, attr in op.node.attr.items() if key != "_output_shapes"}
            function.node_def.add(name=op.name, op=op.type, input=given, attr=attrs)
        else:
            node = function.node_def.add(name=op.name, input=given)
            results = modules.make_op_node(node, op, [*map(specs.get, inputs)])
            specs.update(zip(outputs, results, strict=True))
        made = (op if isinstance(op, TfOp) else TfOp(MAIN, function.node_def[-1])).tf_outputs
        for name, (output, dtype) in zip(outputs, made.items(), strict=True):
            names[name], types[name] = f"{op.name}:{output}", type_enum(dtype)
    for name in block.results:
        functions.add_output(function, names[name], types[name])
    return function


def around_stablehlo(program: Program, values: Values) -> TensorFlowProgram:
    """Another source's program as a graph of one `XlaCallModule` op."""
    if program.written:
        raise ExportError("It updates variables, so it cannot go into a SavedModel.")
    exported = program.export(Export(STABLEHLO, values, range(len(values))))
    slots = tuple(Slot("constant", s.spec) if s.kind == "variable" else s for s in program.slots)
    arguments = [f"{PREFIX}in{index}" for index in range(len(slots))]
    main = _new_function(arguments, slots)
    node = main.node_def.add(
        name=modules.CALL_MODULE, input=[arguments[i] for i in exported.inputs]
    )
    given = [slots[index].spec for index in exported.inputs]
    modules.make_module_node(node, exported.text.encode(), given, exported.outputs)
    for index, spec in enumerate(exported.outputs):
        functions.add_output(main, f"{node.name}:output:{index}", type_enum(spec.dtype))
    return TensorFlowProgram(program.name, slots, program.outputs, {MAIN: main})


def load(folder: Path, **given: Any) -> Program:
    own, resources = saving.load_complete(folder, given["slots"])
    return _in_own_form(TensorFlowProgram(**given, functions=own, resources=resources))


def _in_own_form(graph: TensorFlowProgram) -> Program:
    """In a bundle of version 1 or 2, the program of any other source is held as a graph."""
    common = {field.name: getattr(graph, field.name) for field in fields(Program)}
    if graph.source and graph.source.kind == "converted":
        return Types(**common, types=tuple(graph.output_types))
    nodes = (node for node in graph.functions[MAIN].node_def if "_lockstep_file" in node.attr)
    if not (node := next(nodes, None)) or not stablehlo.is_installed():
        return graph
    file, changes, options = (
        node.attr[f"_lockstep_{key}"].s.decode(errors="surrogateescape")
        for key in ("file", "changes", "compiler_options")
    )
    op = TfOp(MAIN, node)
    shapes = (tuple(None if size < 0 else size for size in shape) for shape in op.attrs["Sout"])
    results = tuple(replace(spec, shape=next(shapes)) for spec in graph.output_specs)
    return StableHloProgram(
        **common,
        data=op.attrs["module"],
        results=results,
        file=file,
        changes=(changes,) * bool(changes),
        compiler_options=options,
    )
