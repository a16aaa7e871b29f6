"""Writes a judged call as a bundle."""

from pathlib import Path

from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.outcome import Stage
from lockstep.record import bundle as bundles
from lockstep.record import manifest


def save(judged: Judged, folder: Path, name: str = "", message: str = "") -> Path:
    manifest.check_replaceable(folder)
    runners, call, facts, programs = judged.runners, judged.call, {}, {}
    for backend in judged.outcomes:
        if ready := runners[backend].ready:
            facts[backend] = {"version": ready.info.version, "device": ready.info.device}
            plan = runners[backend].made_plan(call) if backend in judged.failed else None
            if plan and plan.program.template:
                programs[backend] = plan.program
                facts[backend].update(runners.backend(backend).describe(plan))
    bundle = bundles.Bundle(
        name or call.program.name,
        call,
        judged.reference,
        judged.outcomes,
        runners.backends,
        {backend: Stage(stage) for backend, stage in judged.failed.items()},
        judged.rules,
        judged.audits,
        judged.quality,
    )
    bundles.write(folder, bundle, message or messages.describe(judged, folder), facts, programs)
    return folder
