"""The run's flags, from absl under `python x_test.py` or from pytest."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from lockstep.settings import Settings, dump_config, resolve
from lockstep.settings.options import OPTIONS
from lockstep.testing import file_scope

from_pytest: dict[str, Any] = {}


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
    return resolve({**_from_absl(), **from_pytest}, start, file_scope.environment_for(test_file))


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
    if not script or Path(script).name == "__main__.py" or "pytest" in sys.modules:
        return
    words = (word.lstrip("-").partition("=") for word in sys.argv[1:])
    given = {name: value for name, _, value in words if name in OPTIONS}
    with contextlib.suppress(UsageError):
        settings = resolve(given, Path(script).absolute().parent)
        try:
            check_dump_config(settings)
        except UsageError as error:
            print(f"lockstep: {error}", file=sys.stderr)
            sys.exit(2)
        for name in registry.selected_names(settings):
            if (spec := registry.spec_of(name, settings)).factory:
                client_for(spec).start()
