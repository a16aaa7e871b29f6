"""Writes a pack: a model's inputs for a device that has no Python. See docs/guides/devices.md."""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, dtype_name, is_native, to_bytes
from lockstep.backends import litert, recorded
from lockstep.backends.iree import parameters, runtime
from lockstep.backends.registry import BackendSpec
from lockstep.check import samples as sampling
from lockstep.check.candidates import CANDIDATE
from lockstep.check.request import CheckRequest
from lockstep.engine.plans import ProgramPlan
from lockstep.engine.runners import Run, Runners
from lockstep.errors import BackendError, UsageError
from lockstep.outcome import Failure
from lockstep.record import folders, shipped_files
from lockstep.record.call import Call
from lockstep.session import Session
from lockstep.settings import Settings
from lockstep.settings.options import words

SCRIPT = "run.sh"

_ID = "\0id\0"
"""Stands for the pack's id, which is known only when all else is."""

_SCRIPT_START = f"""#!/bin/sh
# Runs each sample, and writes {recorded.OUTPUTS}/. It needs only IREE's iree-run-module, on PATH or
# given as the arguments: sh {SCRIPT} /data/local/tmp/iree-run-module
set -e
[ $# -gt 0 ] || set -- "${{IREE_RUN_MODULE:-iree-run-module}}"
case $1 in /*) ;; */*) tool=$PWD/$1; shift; set -- "$tool" "$@" ;; esac
cd "$(dirname "$0")"
rm -rf {recorded.OUTPUTS} state
mkdir {recorded.OUTPUTS} state
"""
_SCRIPT_END = f"""rm -r state
uname -nsm >{recorded.OUTPUTS}/{recorded.DEVICE_FILE} 2>/dev/null || true
echo "Done. Copy {recorded.OUTPUTS}/ back into the pack, and run: lockstep check --recorded=PACK"
"""


def write_pack(
    folder: Path,
    request: CheckRequest,
    settings: Settings,
    specs: Mapping[str, BackendSpec],
    seed: int,
    progress: Callable[..., None],
) -> dict[str, Any]:
    """`specs` has the reference, and then an IREE backend or the candidate if there is one.
    Returns the manifest."""
    progress(f"loading {request.model}")
    model, functions = sampling.open_model(request)
    session = Session(model, specs.values(), settings=settings)
    for name in session.backends:
        if problem := session.runners[name].problem_starting():
            raise UsageError(f"{name} is unavailable: {problem.summary}")
    samples, left_out = sampling.plan_samples(session, functions, request, seed)
    samples = sampling.for_candidate(samples, request)
    for name in (name for name in samples if model.signature(name) is None):
        raise UsageError(f"{name} has no input_signature, which a device needs. Give it one.")
    with folders.writing(folder) as partial:
        writer = _Writer(partial, session.runners, request)
        for function, own in samples.items():
            session.reset()
            writer.variables.clear()
            for done, sample in enumerate(own):
                progress(f"{function}: {sample.label}", done, own.count)
                comparison = session.advance(sample.binding, [session.reference])
                if failure := comparison.failures.get(session.reference):
                    raise UsageError(f"The reference rejects {sample.label}. {failure.summary}")
                writer.add(function, sample.label, comparison)
        manifest = writer.finish(seed)
    return {**manifest, "left_out": left_out}


class _Writer:
    def __init__(self, folder: Path, runners: Runners, request: CheckRequest) -> None:
        self._folder, self._runners, self._request = folder, runners, request
        self._target = next(iter([*runners.backends][1:]), "")
        self._samples: list[dict[str, Any]] = []
        self._commands: list[list[str]] = []
        self._modules: dict[ProgramPlan, list[str]] = {}
        self._iree: dict[str, Any] | None = None
        self._candidate: dict[str, str] | None = None
        self._digest = hashlib.sha256()
        self.variables: dict[str, str] = {}
        """For each variable that an earlier sample has written on the device, the file."""
        for name in ("inputs", recorded.OUTPUTS):
            (folder / name).mkdir()
        self._parts: list[Path] = []
        """The candidate, with its external data."""
        if file := request.candidates.get(CANDIDATE):
            name = f"model{file.suffix.lower()}"
            for part in shipped_files.parts_of(file):
                self._parts.append(copy := folder / (name if part == file.name else part))
                if copy.exists() or copy.name in (recorded.FILE_NAME, SCRIPT):
                    raise UsageError(f"A pack has a {part} of its own. Rename that external data.")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.parent / part, copy)
                self._digest.update(copy.read_bytes())
            self._candidate = {"file": name, "function": request.candidate_function}

    def _plan(self, call: Call) -> ProgramPlan:
        if isinstance(plan := self._runners.backend(self._target).plan(call), Failure):
            raise BackendError(f"{self._target} fails at {plan.stage}: {plan.summary}")
        return plan

    def add(self, function: str, label: str, comparison: Run) -> None:
        call, stem = comparison.call, f"{len(self._samples):04}"
        results = comparison.outcomes[comparison.reference].outputs
        in_file: Mapping[str, Any] = {}
        if self._target == CANDIDATE:
            if not (in_file := self._runners.backend(CANDIDATE).describe(self._plan(call))):
                failure = self._runners.run(call, [CANDIDATE]).failures.get(CANDIDATE)
                raise UsageError(f"{self._request.candidate}: {failure and failure.summary}")
            fits = in_file.get("inputs", ())
            if any(own.keys() & {"axes", "cast_to"} or not own["name_in_file"] for own in fits):
                raise UsageError(
                    f"{self._request.candidate} takes other inputs than the model. Pack the file "
                    "on its own."
                )
        inputs = [
            self._input(f"inputs/{stem}-{n}", spec.name, value, _nth(in_file, "inputs", n))
            for n, (spec, value) in enumerate(zip(call.program.arguments, call.args, strict=True))
        ]
        outputs = [
            _tensor(f"{recorded.OUTPUTS}/{_ID}-{stem}-{n}", *pair, _nth(in_file, "outputs", n))
            for n, pair in enumerate(zip(call.program.outputs, results, strict=True))
        ]
        sample = {"function": function, "label": label, "inputs": inputs, "outputs": outputs}
        self._samples.append({**sample, "inputs_sha256": recorded.digest_of(call.args)})
        if self._target not in ("", CANDIDATE):
            self._add_compiled(call, inputs, outputs)
        elif "function" in in_file:
            self._add_shipped(in_file, call, inputs, outputs)

    def _input(self, stem: str, name: str, value: Array, facts: Mapping[str, Any]) -> Any:
        entry = _tensor(stem, name, value, facts)
        if "model_dtype" in entry:
            entry["model_raw"] = f"{stem}.model.bin"
            to_bytes(value).tofile(self._folder / entry["model_raw"])
            details = {"quantization": (facts["scale"], facts["zero_point"]), **facts}
            value = litert.quantised(value, details)
        to_bytes(value).tofile(self._folder / entry["raw"])
        if "npy" in entry:
            np.save(
                self._folder / entry["npy"], value.astype(bytes) if value.dtype == "O" else value
            )
        return entry

    def _add_shipped(
        self, module: Mapping[str, str], call: Call, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        if call.program.written:
            raise UsageError(
                f"{call.program.name} writes variables, and iree-run-module would lose those "
                "inside the .vmfb after each sample. Name an IREE backend instead."
            )
        self._iree = {"device": module["device"]}
        start = [
            "--module=model.vmfb",
            *(f"--{key}={module[key]}" for key in ("function", "device")),
        ]
        given = zip(call.args, (tensor["raw"] for tensor in inputs), strict=True)
        self._add_command(start, list(given), [tensor["raw"] for tensor in outputs])

    def _add_compiled(self, call: Call, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        plan, slots = self._plan(call), call.program.slots
        values = call.values(self._runners.reference)
        if plan.program.arguments not in (None, len(plan.slots)):
            raise UsageError(
                "With dynamic shapes, iree-run-module cannot set this model's variables. "
                "Pack it with --iree_shapes=static."
            )
        arguments = [index for index, slot in enumerate(slots) if slot.kind == "argument"]
        files = dict(zip(arguments, (tensor["raw"] for tensor in inputs), strict=True))
        given = [
            (value, files.get(at) or self.variables.get(slots[at].name) or self._weight(value))
            for at, value in zip(plan.slots, plan.inputs(values), strict=True)
        ]
        for name in plan.updates or ():
            # Two files take turns, so that a sample never writes the file that it reads.
            stem = f"state/{call.program.written.index(name)}"
            is_first = self.variables.get(name) != f"{stem}a.bin"
            self.variables[name] = f"{stem}{'a' if is_first else 'b'}.bin"
        results = [*(t["raw"] for t in outputs), *(self.variables[n] for n in plan.updates or ())]
        self._add_command(self._module(plan), given, results)

    def _weight(self, value: Array) -> str:
        name = f"inputs/weight-{recorded.digest_of([value])[:16]}.bin"
        if not (self._folder / name).exists():
            to_bytes(value).tofile(self._folder / name)
        return name

    def _module(self, plan: ProgramPlan) -> list[str]:
        """Writes a program once, and returns the flags that load it."""
        if plan not in self._modules:
            runners, name = self._runners, f"module{len(self._modules) or ''}.vmfb"
            built = runners.backend(self._target).client.export(
                plan.program, runners.settings.backend_timeout
            )
            if isinstance(built, Failure):
                raise BackendError(f"{self._target} fails at {built.stage}: {built.summary}")
            built.tofile(self._folder / name)
            self._digest.update(built.data)
            facts = runners.backend(self._target).describe(plan)
            # A Vulkan device's address is this machine's own.
            device = facts["iree_device"].partition("://")[0]
            version = runners.versions[self._target].partition(",")[0]
            self._iree = {"version": version, "flags": facts["iree_flags"], "device": device}
            flags = [f"--module={name}", "--function=main", f"--device={device}"]
            if weights := parameters.split(plan.program)[1]:
                archive = f"weights-{recorded.digest_of(weights.values())[:8]}-{len(weights)}.irpa"
                parameters.write_archive(runtime.api(), weights, self._folder / archive)
                shutil.copymode(self._folder / name, self._folder / archive)
                flags.append(f"--parameters={parameters.SCOPE}={archive}")
            self._modules[plan] = flags
        return self._modules[plan]

    def _add_command(
        self, start: Sequence[str], inputs: Sequence[tuple[Array, str]], outputs: Sequence[str]
    ) -> None:
        given = (f"--input={runtime.buffer_type(value)}=@{file}" for value, file in inputs)
        self._commands.append([*start, *given, *(f"--output=@{file}" for file in outputs)])

    def finish(self, seed: int) -> dict[str, Any]:
        request = self._request
        model = {
            "path": os.path.abspath(request.model),
            "sha256": recorded.model_digest(request.model),
            **{
                key: words(getattr(request, key)) for key in ("tags", "input_names", "output_names")
            },
        }
        self._digest.update(json.dumps([model["sha256"], self._samples, self._commands]).encode())
        own = self._digest.hexdigest()[:8]
        for tensor in (tensor for sample in self._samples for tensor in sample["outputs"]):
            tensor.update({k: tensor[k].replace(_ID, own) for k in ("raw", "npy") if k in tensor})
        given = sorted([*self._folder.glob("inputs/*"), *self._parts])
        manifest = {
            "format_version": recorded.FORMAT_VERSION,
            "id": own,
            "versions": folders.versions(),
            "model": model,
            "seed": seed if request.inputs is None else None,
            "inputs_from": request.inputs and str(request.inputs),
            "is_whole": not request.samples,
            "candidate": self._candidate,
            "iree": self._iree,
            "samples": self._samples,
            "files": {str(p.relative_to(self._folder)): recorded.file_digest(p) for p in given},
        }
        (self._folder / recorded.FILE_NAME).write_text(json.dumps(manifest, indent=1), "utf-8")
        if self._commands:
            quoted = (shlex.join(word.replace(_ID, own) for word in c) for c in self._commands)
            lines = "".join(f'"$@" {command}\n' for command in quoted)
            (self._folder / SCRIPT).write_text(_SCRIPT_START + lines + _SCRIPT_END, "utf-8")
            (self._folder / SCRIPT).chmod(0o755)
        return manifest


def _nth(in_file: Mapping[str, Any], side: str, number: int) -> Mapping[str, Any]:
    own = in_file[side][number] if side in in_file else {}
    return {key: value for key, value in own.items() if key != "shape"}


def _tensor(stem: str, name: str, value: Array, in_file: Mapping[str, Any]) -> dict[str, Any]:
    """Its entry in the manifest. The type is the one that the device takes or gives."""
    own = dtype_name(value.dtype)
    entry = {
        "name": name,
        "dtype": own,
        "shape": list(value.shape),
        **in_file,
        "raw": f"{stem}.bin",
    }
    if entry["dtype"] != own:
        entry["model_dtype"] = own
    has_npy = entry["dtype"] == "string" or is_native(entry["dtype"])
    return {**entry, "npy": f"{stem}.npy"} if has_npy else entry
