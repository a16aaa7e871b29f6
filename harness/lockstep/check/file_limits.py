"""Finds what the candidates can take, so that the samples fit them as well as the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, type_of
from lockstep.check.generation import Ranges
from lockstep.engine.own_file import OwnFile, own_file
from lockstep.errors import UsageError
from lockstep.ir.models import Binding
from lockstep.layers.input_ranges import input_ranges
from lockstep.outcome import Failure
from lockstep.record.call import Call
from lockstep.session import Session


def _without_values(binding: Binding) -> Call:
    return Call.of(replace(binding, args=(np.zeros(()),) * len(binding.program.arguments)))


@dataclass(frozen=True)
class Limits:
    """What the candidates can take."""

    specs: Sequence[Spec]
    """The model's arguments, with each open size that a file has fixed."""
    ranges: Ranges
    """The real values that a quantised file can stand for."""
    fixed: Mapping[str, Array | None]
    """The inputs that a file lacks, each with the value that it holds, if that can be found."""
    is_quantised: bool


def shipped_facts(session: Session, binding: Binding, backend: str) -> Mapping[str, Any]:
    runner = session.runners.backend(backend)
    plan = runner.plan(_without_values(binding))
    return {} if isinstance(plan, Failure) else runner.describe(plan)


def limits_of(session: Session, binding: Binding) -> Limits:
    specs, ranges, fixed = list(binding.program.arguments), dict[str, Any](), dict[str, Any]()
    names, is_quantised = (n for n, s in session.backends.items() if s.is_shipped_file), False
    for name in names:
        facts = shipped_facts(session, binding, name)
        fits, is_quantised = facts.get("inputs", ()), is_quantised or bool(facts.get("scheme"))
        for at, (spec, fit) in enumerate(zip(specs, fits, strict=False)):
            sizes, order = (
                fit.get("shape") or (),
                np.argsort(fit.get("axes") or range(len(spec.shape or ()))),
            )
            if sizes and (spec.shape is None or len(sizes) == len(spec.shape)):
                pairs = (
                    zip(spec.shape, (sizes[n] for n in order), strict=True)
                    if spec.shape
                    else zip(sizes, sizes, strict=True)
                )
                specs[at] = replace(spec, shape=tuple(b if a is None else a for a, b in pairs))
        lacking = [
            spec.name for spec, fit in zip(specs, fits, strict=False) if not fit["name_in_file"]
        ]
        if not (lacking or facts.get("scheme", "").startswith(("int8", "int16"))):
            continue
        if isinstance(file := own_file(session.runners, _without_values(binding), name), OwnFile):
            program, fixed = (
                file.binding.program,
                fixed | {key: file.constant(key) for key in lacking},
            )
            values = program.values([np.zeros(())] * len(program.arguments), file.binding.initial)
            found = dict(zip(program.names[0], input_ranges(program, values), strict=True))
            for spec, fit in zip(specs, file.fits, strict=True):
                if fit and (ends := found[fit.name_in_file]):
                    ranges.setdefault(spec.name, ends)
    return Limits(specs, ranges, fixed, is_quantised)


def in_batches(
    label: str, args: Sequence[Array], specs: Sequence[Spec]
) -> Iterator[tuple[str, list[Array]]]:
    """A sample with more rows than a file's fixed batch is run in parts."""
    misfits = [(x, spec) for x, spec in zip(args, specs, strict=True) if not spec.admits(x.shape)]
    counts = {len(x) / ((spec.shape or (0,))[0] or 1) for x, spec in misfits if x.ndim}
    count = int(counts.pop()) if len(counts) == 1 and min(counts).is_integer() else 0
    for x, spec in misfits:
        if not count or not spec.admits((len(x) // count, *x.shape[1:])):
            raise UsageError(
                f"The candidate takes {spec.name} only as {spec.type}, and {label} has "
                f"{type_of(x)}. Give inputs of that shape, or export it with open sizes."
            )
    for part in range(count if misfits else 1):
        own = [
            x if spec.admits(x.shape) else np.split(x, count)[part]
            for x, spec in zip(args, specs, strict=True)
        ]
        yield label + f", part {part + 1}" * bool(misfits), own
