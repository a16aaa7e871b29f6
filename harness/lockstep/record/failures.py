"""The folder that explains a failed call: `<artifacts_dir>/failures/<test>-<id>/`."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import lockstep
from lockstep.errors import UsageError
from lockstep.outcome import Failure

FORMAT_VERSION = 1


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to the artifacts folder {folder}: {error.strerror}. "
        "Set --artifacts_dir or LOCKSTEP_ARTIFACTS_DIR to a folder that you can write to."
    )


def check_writable(artifacts_dir: Path) -> None:
    """Finds out now, not at the first failure. It creates nothing."""
    nearest = next(
        path for path in (artifacts_dir, *artifacts_dir.parents) if os.path.lexists(path)
    )
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(artifacts_dir, error) from None


def new_folder(artifacts_dir: Path, test: str) -> Path:
    """A name for a failure's folder, which is written only if the test does not catch it."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "_", test).strip("._")[:100]
    return artifacts_dir / "failures" / f"{name}-{os.urandom(3).hex()}"


def write(
    folder: Path, test: str, call: str, message: str, failures: Mapping[str, Failure]
) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    manifest = {
        "format_version": FORMAT_VERSION,
        "lockstep_version": lockstep.__version__,
        "test": test,
        "call": call,
        "failures": {
            name: {"stage": f.stage, "summary": f.summary, "op": f.op, "reproduce": f.reproduce}
            for name, f in failures.items()
        },
    }
    try:
        for name, failure in failures.items():
            (partial / name).mkdir(parents=True)
            if failure.evidence:
                shutil.copytree(failure.evidence, partial / name, dirs_exist_ok=True)
            (partial / name / "log.txt").write_text(failure.log or failure.summary, "utf-8")
        (partial / "message.txt").write_text(f"{message}\n", "utf-8")
        (partial / "failure.json").write_text(json.dumps(manifest, indent=2), "utf-8")
        partial.rename(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise _unwritable(folder.parents[1], error) from None
