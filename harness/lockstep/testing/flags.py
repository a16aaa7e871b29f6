"""The run's flags, from absl under `python x_test.py`, or from a runner."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from lockstep.settings import Settings, dump_config, resolve
from lockstep.settings.options import OPTIONS, peek
from lockstep.suite.policy import Scope
from lockstep.testing import file_scope

from_runner: dict[str, Any] = {}
"""The flags of pytest or of `lockstep test`. A file's own arguments beat them."""

scope: Scope | None = None
"""Set in a job of `lockstep test`."""


def define_absl_flags() -> None:
    from absl import flags

    for name, option in OPTIONS.items():
        # Another harness in the same process may own the name. Its value then serves both.
        if name not in flags.FLAGS:
            define: Any = flags.DEFINE_boolean if option.is_switch else flags.DEFINE_string
            define(name, None, option.help)


def _from_absl() -> dict[str, Any]:
    flags = sys.modules.get("absl.flags")
    defined = [flags.FLAGS[name] for name in OPTIONS if name in flags.FLAGS] if flags else []
    return {
        flag.name: flag.value for flag in defined if not flag.using_default_value or flag.present
    }


def settings_for(test_file: Path | None) -> Settings:
    start = test_file.parent if test_file else None
    return resolve({**from_runner, **_from_absl()}, start, file_scope.environment_for(test_file))


def settings_at_import(test_file: Path) -> Settings:
    """For code that runs before absl has parsed anything."""
    return resolve({**from_runner, **peek(sys.argv[1:])}, test_file.parent)


def check_dump_config(settings: Settings) -> None:
    """A bad dump config is bad usage of the whole run, not a failure of each test."""
    if settings.dump_config:
        dump_config.load(settings.dump_config)


def start_workers_early() -> None:
    """Lets the workers start while TensorFlow is imported, before absl has parsed anything.

    This is a guess. A wrong one costs an idle process, and the first test reports any
    error in the settings, except a bad dump config, which ends the script here.
    """
    from lockstep.backends import registry
    from lockstep.backends.client import client_for
    from lockstep.errors import UsageError

    script = getattr(sys.modules["__main__"], "__file__", None)
    if not script or Path(script).name == "__main__.py" or (not scope and "pytest" in sys.modules):
        return
    with contextlib.suppress(UsageError):
        settings = settings_at_import(Path(script).absolute())
        try:
            check_dump_config(settings)
        except UsageError as error:
            print(f"lockstep: {error}", file=sys.stderr)
            sys.exit(2)
        for name in (*registry.selected_names(settings), *(scope.add if scope else ())):
            if (not scope or scope.covers(name)) and (
                spec := registry.spec_of(name, settings)
            ).factory:
                client_for(spec).start()
