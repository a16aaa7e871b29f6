"""A failed call as one folder, complete in itself. See docs/reference/formats.md for the layout."""

import dataclasses
import io
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_name, from_bytes, frozen, is_native, to_bytes
from lockstep.backends import interface
from lockstep.backends.iree import parameters
from lockstep.backends.registry import BackendSpec, Options
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.errors import UsageError
from lockstep.ir.ops import Site
from lockstep.ir.program import SAVED_MODEL, ExportError, Program, Slot
from lockstep.model_source import Source
from lockstep.outcome import Failure, Outcome, Stage, State
from lockstep.record import folders, manifest, shipped_files
from lockstep.record.call import Call
from lockstep.record.folders import versions
from lockstep.record.overwriting import check_outputs
from lockstep.sources import opening
from lockstep.store import weight


@dataclass(frozen=True)
class Bundle:
    test: str
    call: Call
    reference: str
    outcomes: Mapping[str, Outcome]
    specs: Mapping[str, BackendSpec]
    failed: Mapping[str, Stage]
    rules: Rules
    audited: bool = False
    quality: Mapping[str, Thresholds] = dataclasses.field(default_factory=dict)


def write(
    folder: Path,
    bundle: Bundle,
    message: str,
    facts: Mapping[str, Mapping[str, Any]],
    programs: Mapping[str, interface.Program],
) -> None:
    """`facts` has each backend's version, device and flags. `programs` become `input.mlir`."""
    call, graph = bundle.call, bundle.call.program
    if folder.exists():
        read = [(name, spec.options.get("file")) for name, spec in bundle.specs.items()]
        check_outputs(
            {"The bundle": folder}, [*read, ("model", graph.source and graph.source.path)]
        )
    with folders.writing(folder) as partial:
        (partial / "arrays").mkdir()
        arrays: dict[int, dict[str, Any]] = {}
        files = manifest.Writer(partial)

        def store(array: Array) -> int:
            """Equal state is the same object on every backend, and so is stored once."""
            if id(array) not in arrays:
                files.add(f"arrays/{len(arrays)}.npy", *_as_npy(array))
                facts = {"dtype": dtype_name(array.dtype), "shape": array.shape}
                arrays[id(array)] = {"index": len(arrays), **facts}
            return int(arrays[id(array)]["index"])

        def store_all(state: State) -> dict[str, int]:
            return {name: store(value) for name, value in state.items()}

        backends = {}
        for name, outcome in bundle.outcomes.items():
            spec, failure = bundle.specs[name], outcome.failure
            backends[name] = {
                "class": spec.factory,
                "python": spec.python,
                "options": {"options": dict(spec.options), "shared": dict(spec.shared)},
                "shipped": shipped_files.copy_into(partial, spec, call),
                "state": store_all(call.state_on(name)),
                "args": [store(value) for value in call.args_on(name)],
                "in_step": call.in_step(name, bundle.reference),
                "outputs": [store(value) for value in outcome.outputs],
                "updates": store_all(outcome.updates),
                "failure": failure
                and {
                    **{key: getattr(failure, key) for key in ("stage", "summary", "reproduce")},
                    "op": failure.op and graph.describe_op(failure.op),
                },
                **facts.get(name, {}),
            }
            if name in bundle.failed:
                program, named = (
                    parameters.split(programs[name]) if name in programs else (None, {})
                )
                backends[name]["parameters"] = store_all(named)
                _write_evidence(partial / name, failure, program)
        (own := partial / opening.formats()[graph.format].folder).mkdir()
        saved = graph.save(own, call.values(bundle.reference))
        (partial / "message.txt").write_text(f"{message}\n", "utf-8")
        contents = {
            "test": bundle.test,
            "call": call.title,
            "failed": bundle.failed,
            "reference": bundle.reference,
            "versions": versions(),
            "tolerances": [[rule.to_json() for rule in level] for level in bundle.rules],
            "audited": bundle.audited,
            "quality": {name: asdict(limits) for name, limits in bundle.quality.items()},
            "calibration": [[store(value) for value in args] for args in call.calibration],
            "backends": backends,
            "args": [store(value) for value in call.args],
            "initial": store_all({name: call.initial[name] for name in graph.state_names}),
            "function": {
                **saved,
                "format": graph.format,
                "name": graph.name,
                "slots": [asdict(slot) for slot in graph.slots],
                "outputs": graph.outputs,
                "written": graph.written,
                "literals": graph.literals,
                "source": graph.source and asdict(graph.source),
            },
            "sources": [[*key, *dataclasses.astuple(site)] for key, site in graph.sites.items()],
            "arrays": list(arrays.values()),
        }
        files.finish(contents, own.name)


def _write_evidence(
    folder: Path, failure: Failure | None, program: interface.Program | None
) -> None:
    folder.mkdir()
    if failure:
        if failure.evidence:
            shutil.copytree(failure.evidence, folder, dirs_exist_ok=True)
        (folder / "log.txt").write_text(failure.log or failure.summary, "utf-8")
    if program:
        with (folder / "input.mlir").open("w") as file:
            program.write_stablehlo(file)


def read(folder: Path, data: Mapping[str, Any]) -> Bundle:
    """`data` is what `manifest.read` made of the folder."""
    try:
        return _parse(folder, data)
    except UsageError:
        raise
    except (
        KeyError,
        IndexError,
        TypeError,
        ValueError,
        AttributeError,
        OSError,
        ExportError,
    ) as error:
        raise manifest.damaged(folder, f"{type(error).__name__}: {error}") from None


def _parse(folder: Path, data: Mapping[str, Any]) -> Bundle:
    arrays = [
        _load_array(folder / "arrays" / f"{index}.npy", entry["dtype"], entry["shape"])
        for index, entry in enumerate(data["arrays"])
    ]

    def state(indices: Mapping[str, int]) -> State:
        return {name: arrays[index] for name, index in indices.items()}

    def values(indices: Sequence[int]) -> tuple[Array, ...]:
        return tuple(arrays[index] for index in indices)

    specs, states, outcomes = {}, {}, {}
    for name, entry in data["backends"].items():
        copies = {k: str(folder.absolute() / path) for k, path in entry["shipped"].items()}
        own, shared = Options(entry["options"]["options"] | copies), entry["options"]["shared"]
        place = entry["class"], entry["python"]
        specs[name] = BackendSpec(name, *place, own, Options(shared), origin=str(folder))
        states[name] = state(entry["state"])
        failure = entry["failure"] and Failure(
            Stage(entry["failure"]["stage"]), entry["failure"]["summary"]
        )
        outcomes[name] = Outcome(values(entry["outputs"]), state(entry["updates"]), failure)
    backends, reference = data["backends"], data["reference"]
    call = Call(
        _program(folder, data),
        values(data["args"]),
        states.get(reference, next(iter(states.values()))),
        state(data["initial"]),
        states,
        {name: values(entry["args"]) for name, entry in backends.items()},
        out_of_step=frozenset(name for name, entry in backends.items() if not entry["in_step"]),
        calibration=[values(indices) for indices in data.get("calibration", ())],
    )
    if not (source := opening.formats()[call.program.format]).is_installed:
        if not (adopter := opening.adopter_of(call.program, SAVED_MODEL)):
            raise UsageError(f"The bundle {folder} needs {source.install}")
        call = dataclasses.replace(
            call, program=adopter.adopt(call.program, call.values(reference))
        )
    failed = {name: Stage(stage) for name, stage in data["failed"].items()}
    rules = [[Tolerance.from_json(r, str(folder)) for r in level] for level in data["tolerances"]]
    quality = {name: Thresholds(**limits) for name, limits in data.get("quality", {}).items()}
    audited = bool(data.get("audited"))
    return Bundle(data["test"], call, reference, outcomes, specs, failed, rules, audited, quality)


def _program(folder: Path, data: Mapping[str, Any]) -> Program:
    function = data["function"]
    if not (source := opening.formats().get(function["format"])):
        raise UsageError(
            f"The bundle {folder} holds a program of the source {function['format']!r}. Install "
            "the package that provides that source."
        )
    sites = {(entry[0], entry[1]): Site(*entry[2:]) for entry in data["sources"]}
    try:
        return source.load(
            folder / source.folder,
            function,
            name=function["name"],
            slots=tuple(Slot(s["kind"], Spec.from_json(s["spec"])) for s in function["slots"]),
            outputs=tuple(function["outputs"]),
            written=tuple(function["written"]),
            literals=tuple(function["literals"]),
            find_sites=lambda: sites,
            source=Source.from_json(function["source"]) if function.get("source") else None,
        )
    except ImportError:
        raise UsageError(f"The bundle {folder} needs {source.install}") from None


def _as_npy(array: Array) -> tuple[bytes, memoryview]:
    """The header and the data of its file. A type that NumPy lacks is written as bytes."""
    data = to_bytes(array)
    own = np.asarray(array, order="C") if is_native(dtype_name(array.dtype)) else data
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), np.lib.format.header_data_from_array_1_0(own)
    )
    return header.getvalue(), data.data


def _load_array(path: Path, dtype: str, shape: list[int]) -> Array:
    stored = np.load(path, allow_pickle=False)
    return weight(frozen(stored if is_native(dtype) else from_bytes(stored, dtype, shape)))
