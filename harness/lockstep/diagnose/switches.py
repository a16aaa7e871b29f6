"""Finds the optimisation of a backend that makes a result wrong."""

from dataclasses import replace

from lockstep.engine.judged import Judged
from lockstep.engine.judging import AUDIT
from lockstep.engine.runners import Runners
from lockstep.outcome import Stage


def cause_of(failed: Judged, backend: str) -> str:
    """Sentences that name the first `Switch` without which the call agrees, or nothing."""
    runners, call = failed.runners, failed.call
    spec = runners.backends[backend]
    if spec.is_source or backend == failed.reference or failed.stage(backend) is not Stage.MISMATCH:
        return ""
    # Where only an audit has found the fault, a run without one would pass with any switch.
    by_audit = all(own.path == AUDIT for own in failed.verdicts[backend].findings if own.fails)
    tried: list[str] = []
    for switch in runners.backend(backend).switches(call):
        blame = f"The {switch.step} is at fault"
        if not switch.options:
            return (
                f"{blame}, in {switch.name}: it is wrong without {tried[-1]} too." if tried else ""
            )
        specs = [runners.backends[failed.reference], spec.with_options(**switch.options)]
        run = Runners(runners.settings, specs).run(call)
        again = Judged.of(replace(run, rules=failed.rules, audits=by_audit))
        if not (again.failed or again.undecided):
            how = f" To turn that off, {switch.setting}." * bool(switch.setting)
            return f"The result is right without {switch.name}.{how} {blame}."
        tried = [switch.name] * (again.stage(backend) is Stage.MISMATCH)
    return ""
