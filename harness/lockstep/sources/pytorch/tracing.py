"""Gets the ATen ops of the user's code: from `torch.export`, or else by recording one run."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.proxy_tensor import make_fx

from lockstep.arrays import Array
from lockstep.errors import first_line
from lockstep.ir.sites import raised_at
from lockstep.sources.pytorch import copies, graphs
from lockstep.sources.pytorch.copies import Flat, UsersCall, Weight
from lockstep.sources.pytorch.graphs import Graph, Unsupported


@dataclass(frozen=True)
class Recording:
    graph: Graph
    """Its results are only the outputs."""
    inputs: Sequence[int | tuple[str, torch.Tensor]]
    """For each of its arguments: which of the call's it is, or else a weight's name and value."""
    updates: dict[int, str]
    """For each of its arguments that it changes, the name of the new value."""


def of_exported(program: Any, path_of: Callable[[str], str] = str) -> Recording:
    """For an `ExportedProgram`. A call's arguments are counted as its signature has them."""
    modules = (own for own in program.graph_module.modules() if isinstance(own, fx.GraphModule))
    stacks = {n.name: n.meta.get("stack_trace") or "" for own in modules for n in own.graph.nodes}
    with quietly():
        pure = program.run_decompositions({})
    graph, signature = graphs.Reader(path_of, stacks).graph(pure.graph_module), pure.graph_signature
    held, inputs, places = {**pure.state_dict, **pure.constants}, list[Any](), dict[str, int]()
    for at, spec in enumerate(signature.input_specs):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(sum(isinstance(own, int) for own in inputs))
        elif isinstance(held.get(spec.target), torch.Tensor):
            inputs.append((spec.target, held[spec.target]))
        else:
            raise Unsupported(f"It takes {spec.arg.name}, which is no tensor.")
        places[spec.target or spec.arg.name] = at
    specs = [own for own in signature.output_specs if getattr(own.arg, "value", 0) is not None]
    pairs = list(zip(specs, graph["results"], strict=True))
    outputs = [name for own, name in pairs if own.kind is OutputKind.USER_OUTPUT]
    updates = {places[own.target]: name for own, name in pairs if "MUTATION" in own.kind.name}
    return Recording({**graph, "results": outputs}, inputs, updates)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch warns of its own deprecated calls, and logs the graph so far with each error."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), mock.patch("sys.stderr"):
            yield
    finally:
        logging.disable(before)


class _TakesGradients(Exception):
    pass


@contextlib.contextmanager
def _tracing(call: UsersCall) -> Iterator[None]:
    """PyTorch keeps only those frames of a stack whose functions are named `forward`."""
    with contextlib.ExitStack() as stack:
        keep_all = mock.patch.object(
            fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, x: x
        )
        for manager in (quietly(), call.modes(), torch.random.fork_rng([]), keep_all):
            stack.enter_context(manager)
        if not call.takes_gradients:
            stop = mock.patch("torch.autograd._engine_run_backward", side_effect=_TakesGradients)
            stack.enter_context(stop)
        yield


def record(call: UsersCall, values: Sequence[Array]) -> tuple[Recording, Flat, UsersCall, str]:
    """`values` are the arguments and then the weights, which is how the recording counts them.

    Also gives the copy that ran, the call as it has to be made, and why `torch.export` refuses it.
    """
    try:
        return *_exported(call, values), call, ""
    except _TakesGradients:
        refusal = ""
    except Exception as error:
        refusal = f"torch.export refuses it{raised_at(error)}: {first_line(error)}"
    if refusal:
        with contextlib.suppress(_TakesGradients):
            found = _one_run(call, values)
            if not refusal.endswith(_OF_TRANSFORMS):
                return *found, call, refusal
    call = call.with_gradients()
    recording, module = _one_run(call, values)
    reads = (own for own in graphs.all_nodes(recording.graph) if _reads_values(own["op"]))
    if node := next(reads, None):
        where = f" at {node['site'][0]}:{node['site'][1]}" if node["site"] else ""
        refusal = (
            f"It takes gradients, and what it runs depends on the values of {node['op']}{where}."
        )
    return recording, module, call, refusal * bool(node)


_OF_TRANSFORMS = "which is no op."


def _reads_values(op: str) -> bool:
    tags = getattr(graphs.target_of(op), "tags", ())
    return torch.Tag.data_dependent_output in tags or op.startswith(
        ("aten.nonzero", "aten.masked_select")
    )


def _copy(call: UsersCall, values: Sequence[Array]) -> tuple[Flat, tuple[torch.Tensor, ...]]:
    args = tuple(map(Weight.tensor, call.arguments, values))
    return Flat(call, values[len(args) :]), args


def _key(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _exported(call: UsersCall, values: Sequence[Array]) -> tuple[Recording, Flat]:
    with _tracing(call):
        module, args = _copy(call, values)
        starts = copies.prefixes(list(module.roots))

        def path_of(path: str) -> str:
            found = re.fullmatch(r"roots\.(\d+)\.?(.*)", path)
            return (starts[int(found[1])] + found[2]).rstrip(".") if found else ""

        made = of_exported(torch.export.export(module, args), path_of)
    known = {_key(own): len(args) + at for at, own in enumerate(module.state().weights)}
    inputs = [own if isinstance(own, int) else known.get(_key(own[1]), own) for own in made.inputs]
    return Recording(made.graph, inputs, made.updates), module


def _one_run(call: UsersCall, values: Sequence[Array]) -> tuple[Recording, Flat]:
    """The ops that run on these values, gradients included. The module's own errors escape."""
    how: dict[str, Any] = {"_error_on_data_dependent_ops": False, "record_stack_traces": True}
    with _tracing(call):
        module, args = _copy(call, values)
        weights = module.state().weights
        first = make_fx(lambda *flat: module(*flat[: len(args)]), **how)(*args, *weights)
        extra = _lift_tensors(first)

        def again(*flat: torch.Tensor) -> Any:
            with fx.traceback.preserve_node_meta():
                return fx.Interpreter(first).run(*flat, enable_io_processing=False)

        fresh = [
            own.tensor(x).detach()
            for own, x in zip((*call.arguments, *call.target.weights), values, strict=True)
        ]
        with torch.no_grad():
            pure = make_fx(torch.func.functionalize(again), **how)(
                *fresh, *(x.clone() for _, x in extra)
            )
    output, places = (
        pure.graph.output_node(),
        [n for n in pure.graph.nodes if n.op == "placeholder"],
    )
    writes = [n for n in pure.graph.nodes if n.target is torch.ops.aten.copy_.default]
    updates = {places.index(node.args[0]): node.args[1] for node in writes}
    output.args = ([*output.args[0], *updates.values()],)
    for node in writes:
        node.replace_all_uses_with(node.args[1])
        pure.graph.erase_node(node)
    pure.graph.eliminate_dead_code(lambda n: n.op != "call_function" or _decides(n))
    graph = graphs.Reader().graph(pure)
    count = len(graph["results"]) - len(updates)
    named = dict(zip(updates, graph["results"][count:], strict=True))
    graph["results"] = graph["results"][:count]
    return Recording(graph, [*range(len(fresh)), *extra], named), module


def _decides(node: fx.Node) -> bool:
    return torch.Tag.data_dependent_output in getattr(node.target, "tags", ())


def _lift_tensors(module: fx.GraphModule) -> list[tuple[str, torch.Tensor]]:
    """Makes arguments of the tensors that the code made from Python's numbers, or from NumPy's."""
    found, graph = [], module.graph
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [own for own in graph.nodes if own.op == "get_attr"]:
        if isinstance(value := getattr(module, node.target), torch.Tensor):
            found.append((node.name, value.detach()))
            with graph.inserting_before(start):
                node.replace_all_uses_with(graph.placeholder(f"{node.name}_in"))
    return found
