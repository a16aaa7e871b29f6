"""Turns calls of modules, of functions of tensors, and of exported programs into programs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from lockstep.arrays import Array, Spec, frozen
from lockstep.errors import UsageError, first_line
from lockstep.ir import sites
from lockstep.ir.models import Binding, FixedFunction, Function, building_lock
from lockstep.ir.program import Slot
from lockstep.sources.pytorch import graphs, op_rules, tensors, tracing
from lockstep.sources.pytorch.copies import Copy, UsersCall, Weight, after_the_call
from lockstep.sources.pytorch.program import TorchProgram, cause_of
from lockstep.sources.pytorch.tracing import Recording

REFERENCE = "torch"

_MOST_KEPT = 64
"""How many sets of shapes a function's programs are remembered for."""

_NO_LIMIT = 2**63 - 1


def functions_of(root: Any) -> dict[str, Function]:
    """A module's `forward`, and the other public methods that the user's classes give it."""
    if isinstance(root, torch.export.ExportedProgram):
        return {"forward": _Lazy(root)}
    root = getattr(root, "_orig_mod", root)  # What `torch.compile` wraps.
    if isinstance(root, torch.jit.ScriptModule):
        raise UsageError(
            "torch.export takes no TorchScript. Pass the module that it was made from."
        )
    if any(map(torch.nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
        raise UsageError("A lazy module has no weights until its first call. Call it once first.")
    if isinstance(root, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in root.graph.nodes
    ):
        return {"forward": _OfGraph(root)}
    source = _Source(root)
    classes = (own for own in type(root).__mro__ if not own.__module__.startswith("torch."))
    methods = (n for own in classes for n, x in vars(own).items() if inspect.isfunction(x))
    others = [name for name in methods if name != "forward" and not name.startswith("_")]
    return {
        "forward": Traced(source, "forward"),
        **{name: Traced(source, name, is_served=False) for name in ("__call__", *others)},
    }


def if_it_uses_torch(function: Callable[..., Any], args: Sequence[Any]) -> Function | None:
    """For a plain function that is given a tensor, or that holds a module or names PyTorch."""
    function = getattr(function, "_torchdynamo_orig_callable", function)
    inner, leaves = getattr(function, "func", function), dict[str, Any]()
    with contextlib.suppress(UsageError):
        tensors.take_apart(
            [args, getattr(function, "args", ()), getattr(function, "keywords", ())], "", leaves
        )
    held = [inner, getattr(inner, "__self__", None)]
    if inspect.isfunction(inner):
        with contextlib.suppress(ValueError):
            named = inspect.getclosurevars(inner)
            held += [*named.globals.values(), *named.nonlocals.values()]
    names = [x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", "") for x in held]
    has_tensors = any(
        isinstance(x, torch.Tensor | torch.nn.Module) for x in (*held, *leaves.values())
    )
    if has_tensors or any(str(name).split(".")[0] == "torch" for name in names):
        found = Traced(_Source(function), "")
        found.name = str(getattr(inner, "__name__", "function")).strip("<>")
        return found
    return None


class _Source:
    """The user's object, which is copied at its first call. Its functions share its weights."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @functools.cached_property
    def copy(self) -> tuple[Copy, list[Array]]:
        return Copy.of(getattr(self.target, "__name__", type(self.target).__name__), self.target)


class Traced(Function):
    """The user's code, which is exported once for each structure and shape of its arguments."""

    format, reference = TorchProgram.format, REFERENCE

    def __init__(self, source: _Source, method: str, is_served: bool = True) -> None:
        self._source, self.name, self.is_served = source, method, is_served
        self._method = "" if method in ("forward", "__call__") else method
        self._bindings: dict[object, Binding] = {}

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        target = self._source.target
        is_module = isinstance(target, torch.nn.Module)
        try:
            return inspect.signature(
                getattr(target, self._method or "forward") if is_module else target
            )
        except (TypeError, ValueError):
            return inspect.Signature()

    @property
    def parameters(self) -> Sequence[str]:
        given = self._signature.parameters.values()
        return [own.name for own in given if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        given, leaves = self._signature.parameters.values(), dict[str, Any]()
        names = [own.name for own in given if own.kind <= own.POSITIONAL_OR_KEYWORD]
        names += [f"args[{at}]" for at in range(len(names), len(args))]
        form = (
            [tensors.take_apart(x, name, leaves) for name, x in zip(names, args, strict=False)],
            {name: tensors.take_apart(x, name, leaves) for name, x in kwargs.items()},
        )
        with building_lock:
            target, weights = self._source.copy
            is_wide = any(x.dtype == np.float64 for x in weights)
            arrays = tuple(_as_array(name, x, is_wide) for name, x in leaves.items())
            call = UsersCall(
                target,
                self._method,
                Copy.of("the arguments", form)[0],
                tuple(map(_as_argument, leaves, leaves.values())),
                torch.get_default_dtype(),
                torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            )
            specs = tuple(map(Spec.of, leaves, arrays))
            key = (
                label,
                specs,
                call.form.body,
                call.form.shared,
                call.arguments,
                call.autocast,
                call.default_type,
            )
            if not (found := self._bindings.get(key)) or _is_of_one_run(found):
                found = self._bindings[key] = _reused(
                    self._traced(label, call, specs, arrays), found
                )
                if len(self._bindings) > _MOST_KEPT:
                    del self._bindings[next(iter(self._bindings))]
        _refuse_shared_memory(found, leaves)
        return replace(found, args=arrays)

    def _traced(
        self, label: str, call: UsersCall, specs: Sequence[Spec], arrays: Sequence[Array]
    ) -> Binding:
        weights = self._source.copy[1]
        if call.form.weights:
            raise UsageError(
                f"An argument of {label} is a module, or hides a tensor. Close over it."
            )
        try:
            recording, module, call, refusal = tracing.record(call, [*arrays, *weights])
        except UsageError:
            raise
        except graphs.Unsupported as error:
            raise UsageError(f"Lockstep cannot record the ops of {label}. {error}") from None
        except Exception as error:
            cause = f"{type(error).__name__}{sites.raised_at(error)}: {first_line(error)}"
            raise UsageError(f"{label} does not take these arguments. {cause}") from None
        state = module.state()
        if not (state.paths or recording.updates):
            raise UsageError(
                f"{label} returns no tensor or number, so there is nothing to compare."
            )
        held = {own.name: x for own, x in zip(call.target.weights, weights, strict=True)}
        program, initial = _program(label, recording, specs, held, state.paths)
        training = _in_training(
            program, any(own.training for own in module.roots.modules() if own is not module.roots)
        )
        program = replace(program, call=call, refusal=refusal, training=training)
        return Binding(program, (), initial, functools.partial(tensors.filled, state.result))


def _is_of_one_run(binding: Binding) -> bool:
    """Whether other values might run other ops."""
    program: Any = binding.program
    return bool(program.refusal or program.call.takes_gradients)


def _reused(binding: Binding, earlier: Binding | None) -> Binding:
    """With the earlier program if the two are equal, as backends have compiled that."""
    is_same = earlier and earlier.program.fingerprint == binding.program.fingerprint
    return replace(binding, program=earlier.program) if earlier and is_same else binding


def _as_array(name: str, value: Any, is_wide: bool) -> Array:
    """NumPy makes float64 by default, so that becomes float32 unless the weights are float64."""
    if isinstance(value, torch.Tensor):
        return tensors.snapshot(name, value)
    if value.dtype.kind in "OSUMm":
        raise UsageError(f"{name} holds {value.dtype}, which no tensor does.")
    is_narrowed = value.dtype == np.float64 and not (
        is_wide or torch.get_default_dtype().itemsize == 8
    )
    return frozen(np.array(value, np.float32 if is_narrowed else None))


def _as_argument(name: str, value: Any) -> Weight:
    is_tensor = isinstance(value, torch.Tensor)
    return (
        Weight(name, tensors.order_of(value), value.requires_grad)
        if is_tensor
        else Weight(name, (), False)
    )


def _refuse_shared_memory(binding: Binding, leaves: Mapping[str, Any]) -> None:
    """Each backend gets a copy of each argument, and so would not see a change through another."""
    places = {
        n: x.untyped_storage().data_ptr()
        for n, x in leaves.items()
        if torch.is_tensor(x) and x.numel()
    }
    for name in (list(leaves)[at] for at in getattr(binding.program, "changed", ())):
        if others := [own for own in places if own != name and places[own] == places.get(name)]:
            raise UsageError(
                f"The call changes {name}, which shares its memory with {others[0]}. Pass one "
                "tensor and take its views inside the function, or clone one of the two."
            )


def _program(
    label: str,
    recording: Recording,
    specs: Sequence[Spec],
    weights: Mapping[str, Array],
    paths: Sequence[str],
) -> tuple[TorchProgram, dict[str, Array]]:
    """The recording counts the arguments, and then these weights. Any others become slots too."""
    graph, weights = recording.graph, dict(weights)
    places = []
    for own in recording.inputs:
        if not isinstance(own, int):
            name = own[0] + f" ({len(weights)})" * (own[0] in weights)
            weights[name] = tensors.snapshot(name, own[1], is_weight=True)
        places.append(own if isinstance(own, int) else len(specs) + len(weights) - 1)
    every = [*specs, *map(Spec.of, weights, weights.values())]
    arguments = [f"unused.{at}" for at in range(len(every))]
    nodes = list[graphs.Node]()
    for at, name in zip(places, graph["arguments"], strict=True):
        if arguments[at].startswith("unused."):
            arguments[at] = name
        else:  # Export gives a weight that two modules share an argument for each.
            given = [{"tensor": 0}], [arguments[at]], every[at].dtype
            nodes.append(graphs.plain_node("aten.alias.default", name, *given) | {"kwargs": {}})
    updates = dict(sorted((places[at], name) for at, name in recording.updates.items()))
    changed = tuple(at for at in updates if at < len(specs))
    slots = (
        Slot("argument" if at < len(specs) else "variable" if at in updates else "constant", spec)
        for at, spec in enumerate(every)
    )
    results = [*graph["results"], *updates.values()]
    program = TorchProgram(
        label,
        tuple(slots),
        (*paths, *(after_the_call(specs[at].name) for at in changed)),
        json.dumps({"arguments": arguments, "nodes": nodes + graph["nodes"], "results": results}),
        changed=changed,
        written=tuple(every[at].name for at in updates if at not in changed),
    )
    return program, weights


def _in_training(program: TorchProgram, may_be: bool = True) -> str:
    for node in graphs.all_nodes(program.graph) if may_be else ():
        own = graphs.named_arguments(node)
        drops = op_rules.draws(node) and any("dropout" in word for word in (node["op"], *own))
        drops = drops or (op_rules.draws(node) and "bernoulli" in node["op"])
        if drops or (
            "batch_norm" in node["op"] and own.get("training") and own.get("running_mean")
        ):
            deed = "drops random values" if drops else "uses the statistics of the batch"
            op = program.describe_op(node["name"])
            return f"The module is in training mode, so {op} {deed}. Call its eval() first"
    return ""


class OfExported(FixedFunction):
    """An exported program, which has one graph for all the shapes that it takes."""

    reference = REFERENCE

    def __init__(self, exported: Any, form: Any, result: Any) -> None:
        """`form` is `(args, kwargs)` and `result` is what it returns, each with a `Leaf` for each
        of the program's flat inputs and outputs."""
        recording, paths = tracing.of_exported(exported), dict[str, Any]()
        nodes = exported.graph.find_nodes(op="placeholder")
        pairs = zip(exported.graph_signature.input_specs, nodes, strict=True)
        given = [
            (own.arg, node.meta.get("val"))
            for own, node in pairs
            if own.kind is InputKind.USER_INPUT
        ]
        self._fixed = {
            at: own.value for at, (own, _) in enumerate(given) if isinstance(own, ConstantArgument)
        }
        self._form, taken = form, [own for at, own in enumerate(given) if at not in self._fixed]
        # An argument that was fixed at export is no slot.
        kept = [
            at
            for at, own in enumerate(recording.inputs)
            if not (isinstance(own, int) and own in self._fixed)
        ]
        numbers = iter(range(len(taken)))
        recording = Recording(
            {**recording.graph, "arguments": [recording.graph["arguments"][at] for at in kept]},
            [next(numbers) if isinstance(own := recording.inputs[at], int) else own for at in kept],
            {kept.index(at): name for at, name in recording.updates.items()},
        )
        specs = [_spec_of(own.name, value) for own, value in taken]
        outputs = exported.graph_signature.user_outputs
        result = tensors.mapped(result, lambda _, x: None if outputs[x.index] is None else x, "")
        result = tensors.take_apart(result, "out", paths)
        program, initial = _program("forward", recording, specs, {}, list(paths))
        sizes = tuple(
            (own.name, axis, str(size), *_limits(exported, size))
            for own, value in taken
            for axis, size in enumerate(getattr(value, "shape", ()))
            if not str(size).isdigit()
        )
        program = replace(program, sizes=sizes, training=_in_training(program))
        super().__init__(program, initial, functools.partial(tensors.filled, result))

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        """The arguments are nested as they were at export, or else flat."""
        leaves, wanted = dict[str, Any](), dict[str, Any]()
        tensors.take_apart((list(args), dict(kwargs)), "", leaves, numbers=True)
        tensors.take_apart(self._form, "", wanted)
        needed = {path for path, own in wanted.items() if own.index not in self._fixed}
        if needed <= leaves.keys() <= wanted.keys():
            for path, value in leaves.items():
                if (at := wanted[path].index) in self._fixed and value != self._fixed[at]:
                    raise UsageError(
                        f"{label} was exported with {self._fixed[at]!r} in place of {value!r}."
                    )
            args, kwargs = [leaves[path] for path in wanted if path in needed], {}

        def plain(value: Any) -> Any:
            return tensors.snapshot("An argument", value) if torch.is_tensor(value) else value

        return super().bind(label, [*map(plain, args)], {k: plain(x) for k, x in kwargs.items()})


def _spec_of(name: str, value: Any) -> Spec:
    if not isinstance(value, torch.Tensor):
        return Spec(name, "int64", ())
    shape = tuple(int(str(size)) if str(size).isdigit() else None for size in value.shape)
    return Spec(name, tensors.name_of(value.dtype), shape)


def _limits(exported: Any, size: Any) -> tuple[int, int]:
    """Export assumes that a size is at least 2, and its programs take 0 and 1 too."""
    if (known := exported.range_constraints.get(size.node.expr)) is None:
        return 0, _NO_LIMIT
    least = int(known.lower) if known.lower > 2 else 0
    return least, int(known.upper) if known.upper < _NO_LIMIT else _NO_LIMIT


def _nested(spec: Any) -> Any:
    return pytree.tree_unflatten([*map(tensors.Leaf, range(spec.num_leaves))], spec)


class _Lazy(Function):
    """An `ExportedProgram`, which is read at its first call, as that takes seconds."""

    format, reference, name = TorchProgram.format, REFERENCE, "forward"

    def __init__(self, exported: Any) -> None:
        self._exported = exported

    @functools.cached_property
    def _function(self) -> OfExported:
        calls = self._exported.call_spec
        args, kwargs = _nested(calls.in_spec)
        try:
            with building_lock:
                return OfExported(self._exported, (list(args), kwargs), _nested(calls.out_spec))
        except graphs.Unsupported as error:
            raise UsageError(f"Lockstep cannot run this exported program. {error}") from None

    def signature(self, label: str) -> Binding:
        return self._function.signature(label)

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        return self._function.bind(label, args, kwargs)


class _OfGraph(Function):
    """An exported program's `module()`, or what a quantiser makes of one. No pickle keeps it."""

    format, reference, name = TorchProgram.format, REFERENCE, "forward"

    def __init__(self, module: Any) -> None:
        self._module, self._functions = module, dict[str, _Lazy]()

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        def own(name: str, value: Any) -> torch.Tensor:
            return tensors.to_own_tensor(_as_array(name, value, False))

        given = tensors.mapped((tuple(args), dict(kwargs)), own, "")
        key = repr(tensors.mapped(given, lambda _, x: (x.dtype, x.shape), ""))
        if key not in self._functions:
            try:
                with building_lock, tracing.quietly():
                    self._functions[key] = _Lazy(torch.export.export(self._module, *given))
            except Exception as error:
                raise UsageError(
                    f"{label} does not take these arguments. {cause_of(error)}"
                ) from None
        return self._functions[key].bind(label, *given)
