"""The backend interface, and the machinery that runs backends in worker processes.

A backend of your own needs only the names below. See docs/guides/backend-plugin.md.
"""

from lockstep.backends.interface import (
    Backend,
    Context,
    Executable,
    Info,
    Program,
    StageError,
    Switch,
)
from lockstep.outcome import Stage

__all__ = ["Backend", "Context", "Executable", "Info", "Program", "Stage", "StageError", "Switch"]
