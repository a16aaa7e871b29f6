"""A failed call as one folder, complete in itself. See docs/debugging.md for the layout."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, Spec
from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.compare.verdict import Verdict
from lockstep.execution.call import Call
from lockstep.execution.plans import Plan, plan_for
from lockstep.model import saving
from lockstep.model.graph import Graph, Site, Slot
from lockstep.model.lowering import LoweringError
from lockstep.outcome import Failure, Outcome, Stage, State
from lockstep.record import folders, manifest, tensors
from lockstep.record.versions import versions


@dataclass(frozen=True)
class Bundle:
    test: str
    call: Call
    initial: State
    """The saved state, which decides the weights that a program may embed."""
    specs: Mapping[str, BackendSpec]
    failed: Mapping[str, Stage]
    rules: Rules
    message: str
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """Not stored: replaying makes them again."""

    @property
    def wrong_outputs(self) -> dict[str, str]:
        """Each backend's first output that disagrees."""
        pairs = self.verdicts.items()
        return {n: f.path for n, verdict in pairs for f in verdict.findings[::-1] if not f.agrees}


def write(folder: Path, bundle: Bundle, timeout: float) -> None:
    call, graph = bundle.call, bundle.call.graph
    with folders.writing(folder) as partial:
        (partial / "arrays").mkdir()
        arrays: dict[int, dict[str, Any]] = {}

        def store(array: Array) -> int:
            """Equal state is the same object on every backend, and so is stored once."""
            if id(array) not in arrays:
                name = f"arrays/{len(arrays)}.npy"
                arrays[id(array)] = {
                    "index": len(arrays),
                    **tensors.save(partial / name, array, folder / name),
                }
            return int(arrays[id(array)]["index"])

        def store_all(state: State) -> dict[str, int]:
            return {name: store(value) for name, value in state.items()}

        backends = {}
        for name, outcome in call.outcomes.items():
            spec, failure = bundle.specs[name], outcome.failure
            setup = json.loads(spec.setup)
            backends[name] = {
                "class": spec.factory,
                "python": spec.python,
                "options": {key: setup.get(key, {}) for key in ("options", "shared")},
                "state": store_all(call.states[name]),
                "args": [store(value) for value in call.own_args.get(name, call.args)],
                "in_step": call.in_step(name),
                "outputs": [store(value) for value in outcome.outputs],
                "updates": store_all(outcome.updates),
                "failure": failure
                and {key: getattr(failure, key) for key in ("stage", "summary", "op", "reproduce")},
                **_write_backend(partial / name, bundle, name, timeout),
            }
        saving.save_complete(graph, call.values(next(iter(call.outcomes))), partial / "saved_model")
        (partial / "message.txt").write_text(f"{bundle.message}\n", "utf-8")
        contents = {
            "test": bundle.test,
            "call": call.title,
            "failed": bundle.failed,
            "reference": call.reference,
            "versions": versions(),
            "tolerances": [[rule.to_json() for rule in level] for level in bundle.rules],
            "backends": backends,
            "args": [store(value) for value in call.args],
            "initial": store_all({name: bundle.initial[name] for name in graph.state_names}),
            "function": {
                "name": graph.name,
                "slots": [asdict(slot) for slot in graph.slots],
                "outputs": graph.outputs,
                "written": graph.written,
                "literals": graph.literals,
            },
            "sources": [[*key, *dataclasses.astuple(site)] for key, site in graph.sites.items()],
            "arrays": list(arrays.values()),
        }
        manifest.write(partial, contents)


def _write_backend(folder: Path, bundle: Bundle, name: str, timeout: float) -> dict[str, Any]:
    """A failed backend's MLIR and log. Returns its version, device and flags."""
    call, spec = bundle.call, bundle.specs[name]
    failure = call.outcomes[name].failure
    if name in bundle.failed:
        folder.mkdir()
    if failure and name in bundle.failed:
        if failure.evidence:
            shutil.copytree(failure.evidence, folder, dirs_exist_ok=True)
        (folder / "log.txt").write_text(failure.log or failure.summary, "utf-8")
    if not spec.factory or isinstance(ready := client_for(spec).status(timeout), Failure):
        return {}
    facts: dict[str, Any] = {"version": ready.info.version, "device": ready.info.device}
    if name in bundle.failed and ready.form == "stablehlo":
        if isinstance(plan := plan_for(call.graph, call.values(name), bundle.initial, ready), Plan):
            with (folder / "input.mlir").open("w") as file:
                plan.program.write_stablehlo(file)
            facts.update(client_for(spec).describe(plan.program, timeout))
    return facts


def read(folder: Path, data: Mapping[str, Any]) -> Bundle:
    """`data` is what `manifest.read` made of the folder."""
    try:
        return _parse(folder, data)
    except (
        KeyError,
        IndexError,
        TypeError,
        ValueError,
        AttributeError,
        OSError,
        LoweringError,
    ) as error:
        raise manifest.damaged(folder, f"{type(error).__name__}: {error}") from None


def _parse(folder: Path, data: Mapping[str, Any]) -> Bundle:
    arrays = [
        tensors.load(folder / "arrays" / f"{index}.npy", entry["dtype"], entry["shape"])
        for index, entry in enumerate(data["arrays"])
    ]

    def state(indices: Mapping[str, int]) -> State:
        return {name: arrays[index] for name, index in indices.items()}

    def values(indices: Sequence[int]) -> tuple[Array, ...]:
        return tuple(arrays[index] for index in indices)

    function = data["function"]
    slots = tuple(Slot(slot["kind"], Spec.from_json(slot["spec"])) for slot in function["slots"])
    sites = {(entry[0], entry[1]): Site(*entry[2:]) for entry in data["sources"]}
    functions, resources = saving.load_complete(folder / "saved_model", slots)
    graph = Graph(
        function["name"],
        functions,
        slots,
        tuple(function["outputs"]),
        tuple(function["written"]),
        resources,
        tuple(function["literals"]),
        lambda: sites,
    )
    specs, states, outcomes = {}, {}, {}
    for name, entry in data["backends"].items():
        setup = json.dumps(entry["options"])
        specs[name] = BackendSpec(name, entry["class"], entry["python"], setup, f"{folder}: {name}")
        states[name] = state(entry["state"])
        failure = entry["failure"] and Failure(
            Stage(entry["failure"]["stage"]), entry["failure"]["summary"]
        )
        outcomes[name] = Outcome(values(entry["outputs"]), state(entry["updates"]), failure)
    own_args = {name: values(entry["args"]) for name, entry in data["backends"].items()}
    astray = frozenset(name for name, entry in data["backends"].items() if not entry["in_step"])
    return Bundle(
        data["test"],
        Call(
            graph,
            values(data["args"]),
            data["reference"],
            states,
            outcomes,
            astray=astray,
            own_args=own_args,
        ),
        state(data["initial"]),
        specs,
        {name: Stage(stage) for name, stage in data["failed"].items()},
        [
            [Tolerance.from_json(rule, str(folder)) for rule in level]
            for level in data["tolerances"]
        ],
        "",
    )
