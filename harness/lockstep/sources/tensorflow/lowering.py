"""Lowers a graph to StableHLO: for the shapes of one call, or once for all shapes."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import tensorflow as tf
from tensorflow.python.eager import context

from lockstep.arrays import Array, Spec
from lockstep.errors import first_line
from lockstep.ir.program import Exported, ExportError, Values
from lockstep.sources.tensorflow import exported_module, functions, module_lowering, saving
from lockstep.sources.tensorflow.functions import MAIN, PREFIX, FunctionDef, copy_of
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.runtime import (
    Installed,
    cpu,
    error_text,
    export_error,
    new_variable,
    to_tensor,
)

MAX_BAKED_VALUES = 4096
"""A shape, an axis or a count is small. Larger tensors are never made compile-time constants."""

_EXPORTED = "exported to StableHLO through XLA, for each call's shapes"
_AROUND_MODULES = (
    "its own StableHLO ops, with the rest exported through XLA, for each call's shapes"
)
_SAVED = "from a SavedModel that Lockstep writes, for each call's shapes"
_IMPORTED = "imported from a SavedModel that Lockstep writes, with open dimensions"


def lower(graph: Graph, values: Sequence[Array], baked: frozenset[int] = frozenset()) -> Exported:
    """Lowers for one value per slot. `baked` is the choice made for earlier values, if any."""
    for slot in graph.slots:
        if slot.kind == "resource" or slot.spec.dtype == "string":
            what = "a string" if slot.kind != "resource" else "a resource, not a variable"
            raise ExportError(f"{slot.name} is {what}, which StableHLO cannot hold.", kind=what)
    if not graph.op_types.isdisjoint(("Switch", "Merge")):
        raise ExportError(
            "It has TF1's control flow (Switch and Merge ops), which StableHLO cannot hold. Export "
            "the model again after tf.compat.v1.enable_control_flow_v2()."
        )
    if not (held := module_lowering.placeholders(graph, values)):
        return _export(graph, values, baked)
    lowered = _export(replace(graph, functions=held.functions), values, baked)
    text = exported_module.with_plain_header(held.fill_in(lowered.text))
    return replace(lowered, text=text, route=_AROUND_MODULES)


def _export(graph: Graph, values: Sequence[Array], baked: frozenset[int]) -> Exported:
    """Has TensorFlow export the graph through XLA.

    Given tensors, TensorFlow drops the arguments that it needs as constants without saying which.
    Given specs it refuses instead. So this exports from specs; if that fails, it bakes in every
    small value, then frees one at a time and keeps each that still exports.
    """
    best = _try_export(graph, values, baked)
    if isinstance(best, Exported):
        return best
    baked = frozenset(i for i, value in enumerate(values) if value.size <= MAX_BAKED_VALUES)
    attempt = _try_export(graph, values, baked) if baked and _may_need_constants(best) else best
    if not isinstance(attempt, Exported):
        raise attempt
    # Floats are rarely needed as constants, and a model has hundreds, so they go first and at once.
    floats = frozenset(i for i in baked if values[i].dtype.kind not in "iub")
    lowered = attempt
    for group in [floats, *(frozenset([i]) for i in sorted(baked))]:
        if group & lowered.baked:
            attempt = _try_export(graph, values, lowered.baked - group)
            lowered = attempt if isinstance(attempt, Exported) else lowered
    return lowered


def _may_need_constants(error: ExportError) -> bool:
    return "unsupported operations" not in error.failure.log


def _try_export(
    graph: Graph, values: Sequence[Array], baked: frozenset[int]
) -> Exported | ExportError:
    variables = [i for i, slot in enumerate(graph.slots) if slot.kind == "variable"]
    tensors = [
        i for i, slot in enumerate(graph.slots) if slot.kind != "variable" and i not in baked
    ]
    main = _bake(graph, {index: values[index] for index in sorted(baked)})
    functions.keep_arguments(main, tensors + variables)
    installed = Installed({**graph.functions, MAIN: main})
    try:
        with tf.device(cpu()):
            exported = context.context().get_compiler_ir(
                device_name=cpu(),
                platform_name=None,
                function_name=installed.main,
                flat_args=[tf.TensorSpec(values[i].shape, values[i].dtype) for i in tensors],
                captured_inputs=[new_variable(to_tensor(values[i])) for i in variables],
                stage="stablehlo",
            )
    except (ValueError, RuntimeError, tf.errors.OpError) as error:
        summary = error_text(error).removeprefix("Failed getting HLO text: '")
        return export_error(
            re.sub(rf"{installed.prefix}f\d+(\[\])?", graph.name, summary), str(error)
        )
    # MLIR falls back on this generic form for a module that fails its verifier.
    if b'\n"builtin.module"()' in b"\n" + exported:
        return ExportError(
            "TensorFlow exports it as invalid StableHLO, as it does for a cond whose branches give "
            "different shapes.",
            exported.decode(),
        )
    module = exported_module.parse(exported.decode())
    if module.is_dynamic:
        return ExportError(
            "A shape in this function depends on the data (as with boolean_mask, unique, or where "
            "with one argument), which the export to static shapes cannot express.",
            module.text,
        )
    inputs, count = tuple(tensors + variables), len(graph.outputs)
    if len(module.parameters) != len(inputs) or set(module.aliases) != set(
        range(count, len(module.results))
    ):
        return ExportError("TensorFlow's export dropped a parameter or a result.", module.text)
    names = [*graph.outputs]
    names += [graph.slots[inputs[module.aliases[i]]].name for i in sorted(module.aliases)]
    specs = [
        Spec(n, *exported_module.read_type(t)) for n, t in zip(names, module.results, strict=True)
    ]
    return Exported(
        inputs, specs[:count], _EXPORTED, module.text, specs[count:], baked, module.uses_parameters
    )


def _bake(graph: Graph, values: Mapping[int, Array]) -> FunctionDef:
    """A copy of the main function that takes these slots' values from constants."""
    main = copy_of(graph.functions[MAIN])
    for index, value in values.items():
        argument = main.signature.input_arg[index].name
        name = f"{PREFIX}baked{index}"
        if graph.slots[index].kind != "variable":
            functions.replace_uses(main, argument, f"{name}:output:0")
            functions.add_constant(main, name, value)
            continue
        # XLA follows a constant through a variable, so assigning one first is enough.
        functions.replace_uses(main, argument, f"{name}_handle:output:0")
        inputs = [argument, functions.add_constant(main, name, value)]
        dtype = functions.type_enum(value.dtype)
        functions.add_node(main, f"{name}_assign", "AssignVariableOp", inputs, dtype=dtype)
        inputs = [argument, f"^{name}_assign"]
        functions.add_node(
            main, f"{name}_handle", "Identity", inputs, T=functions.type_enum("resource")
        )
    return main


def save_for_shapes(graph: Graph, values: Values, fed: Sequence[int], folder: Path) -> Exported:
    """For a backend that takes a SavedModel, and no StableHLO."""
    saving.save(
        module_lowering.with_fixed_shapes(graph, values), values, fed, graph.written, folder
    )
    outputs, updates = graph.output_specs, graph.written_specs
    return Exported(fed, outputs, _SAVED, updates=updates, uses_inputs=bool(graph.slots))


_PIPELINE = "tf-lower-to-mlprogram-and-hlo"
_LEFT_OVER = r'(?:= |^ *)"tf\.(\w+)".*?(?:loc\((#loc\d*)\))?$'


def _import(folder: str, names: Sequence[str], with_locations: bool) -> str:
    imported = tf.mlir.experimental.convert_saved_model(folder, ",".join(names), with_locations)
    return str(tf.mlir.experimental.run_pass_pipeline(imported, _PIPELINE, with_locations))


def _op_in(location: str) -> str | None:
    """The first node that a location names. Its callers come after it."""
    found = re.search(r'"([^"@]+)@\w+"', location)
    return found and found[1]


def _left_over_op(text: str) -> str | None:
    left = re.search(_LEFT_OVER, text, re.MULTILINE)
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    def spelled_out(location: str) -> str:
        return re.sub(r"#loc\d*", lambda found: spelled_out(aliases[found[0]]), location)

    return _op_in(spelled_out(left[2])) if left and left[2] else None


def import_dynamic(graph: Graph, values: Values, fed: Sequence[int], scratch: Path) -> Exported:
    """A module whose `main` takes the arguments. `set_state` takes the other `fed` slots, and
    `get_state` returns the written variables; each exists only if it has something to do."""
    state = [index for index in fed if graph.slots[index].kind != "argument"]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        names = saving.save_stateful(graph, values, state, Path(folder))
        try:
            text = _import(folder, names, with_locations=False)
            # Locations hold names that differ from run to run, which would defeat the cache.
            if left := re.search(_LEFT_OVER, text, re.MULTILINE):
                text = _import(folder, names, with_locations=True)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            log = str(getattr(error, "message", error))
            found = re.search(r"error: (.+)", log)
            summary = first_line(found[1] if found else log)
            raise export_error(summary, log, _op_in(log)) from None
    if left:
        summary = f"TensorFlow has no StableHLO for tf.{left[1]} here."
        raise ExportError(summary, text, op=_left_over_op(text))
    for name in names:
        if not re.search(rf"func\.func (public )?@{name}\(", text):
            raise ExportError(f"TensorFlow's import dropped the function `{name}`.", text)
    return Exported(fed, graph.output_specs, _IMPORTED, text, graph.written_specs, state=len(state))
