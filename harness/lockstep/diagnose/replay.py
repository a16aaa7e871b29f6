"""Runs a bundle's call again."""

import dataclasses
import json
import os
from collections.abc import Sequence

from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Rules
from lockstep.execution.call import Call
from lockstep.execution.judged import Judged
from lockstep.execution.judging import judge
from lockstep.execution.running import run_everywhere
from lockstep.record.bundle import Bundle
from lockstep.settings import Settings


def spec_for(bundle: Bundle, name: str, settings: Settings) -> BackendSpec:
    """A backend as the bundle recorded it, with this machine's cache and the flags given now."""
    if name not in bundle.specs:
        return registry.spec_of(registry.canonical(name, settings, "--target_backends"), settings)
    spec = bundle.specs[name]
    file = spec.factory.rpartition(":")[0]
    moved = any(p and os.path.isabs(p) and not os.path.exists(p) for p in (file, spec.python))
    if moved and name in registry.known_names(settings):
        return registry.spec_of(name, settings)
    if not spec.factory:
        return spec
    setup = json.loads(spec.setup)
    for key, value in registry.shared_options(settings).items():
        if key in settings.origins and not settings.origins[key].startswith(
            f"{settings.config.path}"
        ):
            setup["shared"][key] = value
            setup["options"].pop(key, None)
    setup = registry.worker_setup(setup["options"], setup["shared"], settings)
    return dataclasses.replace(spec, setup=setup)


def specs_for(bundle: Bundle, names: Sequence[str], settings: Settings) -> list[BackendSpec]:
    """The reference, then these backends."""
    asked = settings.origins.get("reference_backend") == "--reference_backend"
    reference = settings.reference_backend if asked else bundle.call.reference
    specs = [spec_for(bundle, registry.ALIASES.get(n, n), settings) for n in (reference, *names)]
    return list({spec.name: spec for spec in specs}.values())


def rerun(
    bundle: Bundle,
    specs: Sequence[BackendSpec],
    timeout: float,
    rules: Rules | None = None,
    explain: bool = False,
) -> Judged:
    """The first spec is the reference. A backend that is new to the bundle starts from the state
    that the bundle's reference had."""
    old = bundle.call
    fallback = old.states.get(old.reference) or next(iter(old.states.values()))
    states = {spec.name: old.states.get(spec.name, fallback) for spec in specs}
    quiet = () if explain else states
    # In a trace, a backend's arguments may have come from its own earlier results.
    args = {spec.name: old.own_args.get(spec.name, old.args) for spec in specs}
    outcomes = {}
    for own in {tuple(map(id, own)): own for own in args.values()}.values():
        group = [s for s in specs if list(map(id, args[s.name])) == list(map(id, own))]
        outcomes.update(
            run_everywhere(old.graph, own, group, states, bundle.initial, timeout, quiet)
        )
    outcomes = {spec.name: outcomes[spec.name] for spec in specs}
    astray = frozenset(name for name in old.states if not old.in_step(name))
    call = Call(old.graph, old.args, specs[0].name, states, outcomes, astray=astray, own_args=args)
    return Judged(call, judge(call, bundle.rules if rules is None else rules))
