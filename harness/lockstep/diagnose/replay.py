"""Makes the runners that run a bundle's call again."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec, Options
from lockstep.engine.runners import Runners
from lockstep.errors import UsageError
from lockstep.record.bundle import Bundle
from lockstep.settings import Settings
from lockstep.settings.config_file import LAUNCHER_KEYS, SHARED_KEYS, ConfigFile


def runners_for(
    bundle: Bundle, names: Sequence[str], settings: Settings, candidate: Path | None = None
) -> Runners:
    """These backends and the bundle's reference, judged by the bundle's tolerances alone.

    `candidate` takes the place of the bundle's own.
    """
    if candidate:
        bundle = _with_candidate(bundle, candidate)
    sources = (name for name, spec in bundle.specs.items() if spec.is_source)
    if own_name := next((name for name in sources if name not in settings.config.variants), ""):
        settings = dataclasses.replace(settings, own_reference=own_name)
    asked = settings.origins.get("reference_backend") == "--reference_backend"
    reference = settings.reference_backend if asked else bundle.reference
    specs = [_spec(bundle, registry.ALIASES.get(n, n), settings) for n in (reference, *names)]
    for spec in specs if bundle.call.program.written else ():
        if spec.factory == registry.RECORDED:
            flag = shlex.quote(f"--recorded={spec.options['folder']}")
            raise UsageError(
                "This call's recorded outputs depend on the calls before it, so it cannot be "
                f"judged alone. Run: lockstep check {flag}"
            )
    for spec in (spec for spec in specs if spec.is_shipped_file):
        if _is_missing(path := spec.options.get("file") or spec.options.get("folder")):
            other = ", or name it with --candidate" * (
                spec.name == "candidate" and "file" in spec.options
            )
            raise UsageError(
                f"{spec.name} needs {path}, which is not on this machine and not in the bundle. "
                f"Copy it into the current folder{other}."
            )
    own = dataclasses.replace(settings, reference_backend=specs[0].name, config=ConfigFile())
    own = dataclasses.replace(own, audit=settings.audit or bundle.audited)
    runners = Runners(own, specs)
    runners.rules, runners.quality = bundle.rules, bundle.quality
    return runners


def _with_candidate(bundle: Bundle, file: Path) -> Bundle:
    spec = bundle.specs.get("candidate")
    if not (spec and "file" in spec.options):
        raise UsageError("--candidate is for the bundle of a check that had one. Leave it out.")
    suffix = Path(spec.options["file"]).suffix.lower()
    if not (file.is_file() and file.suffix.lower() == suffix):
        raise UsageError(f"For this bundle, --candidate takes a {suffix} file. {file} is none.")
    built = Options({**spec.shared, "built": file.stat().st_ctime_ns})
    spec = dataclasses.replace(spec.with_options(file=str(file.absolute())), shared=built)
    return dataclasses.replace(bundle, specs={**bundle.specs, spec.name: spec})


def _spec(bundle: Bundle, name: str, settings: Settings) -> BackendSpec:
    """A backend as the bundle recorded it, with this machine's cache and the flags given now."""
    if name not in bundle.specs:
        return registry.spec_of(registry.canonical(name, settings, "--target_backends"), settings)
    spec = bundle.specs[name]
    file, colon, cls = spec.factory.rpartition(":")
    if (_is_missing(file) or _is_missing(spec.python)) and name in registry.known_names(settings):
        return registry.spec_of(name, settings)
    given = settings.given & set(SHARED_KEYS)
    on_device = ("launcher_python", "delegate") if "launcher" in spec.options else ()
    own = spec.options.without(*given).items()
    options = {key: value if key in on_device else _relocated(value) for key, value in own}
    if on_device and name in settings.config.variants:
        # The way to a device differs from one machine to the next.
        here = registry.spec_of(name, settings).options
        options |= {key: here[key] for key in LAUNCHER_KEYS if key in here}
    spec = dataclasses.replace(
        spec,
        factory=_relocated(file) + colon + cls,
        python=_relocated(spec.python),
        options=Options(options),
        shared=Options({key: _relocated(value) for key, value in spec.shared.items()}),
    )
    return spec.with_settings(settings, given)


def _is_missing(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)


def _relocated(value: Any) -> Any:
    """A path of another checkout becomes the longest end of it that exists here."""
    parts = Path(value).parts if _is_missing(value) else ()
    ends = (Path(*parts[start:]).absolute() for start in range(1, len(parts)))
    return next((str(end) for end in ends if end.exists()), value)
