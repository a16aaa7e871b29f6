"""What importing `tf_test_utils` does: it defines the absl flags, and starts the workers early."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.backends.client import start_workers
from lockstep.engine import source_worker
from lockstep.errors import UsageError
from lockstep.run_state import run_state
from lockstep.settings import Settings, dump_config, resolve
from lockstep.settings.options import OPTIONS, peek
from lockstep.sources import opening


def define_absl_flags() -> None:
    from absl import flags

    for name, option in OPTIONS.items():
        # Another harness in the same process may own the name. Its value then serves both.
        if name not in flags.FLAGS:
            define: Any = flags.DEFINE_boolean if option.is_switch else flags.DEFINE_string
            define(name, None, option.help)


def settings_at_import(test_file: Path) -> Settings:
    """For code that runs before absl has parsed anything."""
    return resolve({**run_state.flags, **peek(sys.argv[1:])}, test_file.parent)


@contextlib.contextmanager
def _importing(is_script: bool) -> Iterator[None]:
    """Keeps a test script's collector away from TensorFlow's modules, now and at exit. Going
    through them takes over a second in all."""
    if pauses := is_script and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.freeze()
            gc.enable()


def start_workers_early() -> None:
    """Lets the workers start while TensorFlow is imported and the model is built.

    Which backends the tests will use is a guess, and a wrong one costs an idle process. The first
    test reports any error in the settings, except a bad dump config, which ends the script here.
    """
    script, specs = getattr(sys.modules["__main__"], "__file__", ""), {}
    is_test_file = script and Path(script).name != "__main__.py"
    if is_test_file and (run_state.scope or "pytest" not in sys.modules):
        with contextlib.suppress(UsageError):
            settings = settings_at_import(Path(script).absolute())
            try:
                if settings.dump_config:
                    dump_config.load(settings.dump_config)
            except UsageError as error:
                print(f"lockstep: {error}", file=sys.stderr)
                sys.exit(2)
            selected = run_state.in_this_job(registry.selected_names(settings))
            specs = registry.specs_of(settings, selected)
    start_workers({name: spec for name, spec in specs.items() if not spec.needs_tensorflow})
    # Other sources' models need no TensorFlow.
    with contextlib.suppress(ImportError), _importing(bool(specs)):
        source_worker.start_servers([opening.formats()["tensorflow"]])
        if specs:
            source_worker.worker_for("tensorflow").start()
            start_workers(specs)
