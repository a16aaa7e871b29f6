"""Reads a StableHLO file, and refuses a module that nothing could run."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.ir.models import FixedFunction, Functions
from lockstep.ir.program import Slot
from lockstep.model_source import start_of
from lockstep.sources.stablehlo import BYTECODE, Unreadable
from lockstep.sources.stablehlo.program import StableHloProgram
from lockstep.textfile import read_text

MAX_BYTES = 900 << 20
"""As text a program takes twice the room of its bytecode, and a SavedModel that holds it must stay
below 2 GiB."""


def read_file(path: Path) -> Functions:
    """Its `main`, or else each of its public functions."""
    from lockstep.sources.stablehlo import modules

    if path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Make its weights arguments."
        )
    is_bytecode = start_of(path).startswith(BYTECODE)
    data = path.read_bytes() if is_bytecode else read_text(path, MAX_BYTES).encode()
    file = str(path.absolute())
    try:
        if is_bytecode and _crashes_reader(data):
            raise Unreadable("Its bytecode is damaged, and crashes MLIR's reader. Copy it again.")
        module = modules.read(data, file)
        if not (names := modules.entry_points(module)):
            raise Unreadable("It has no public function. Give it a func.func called main.")
        returning = [n for n in names if modules.returns_values(modules.functions_of(module)[n])]
        names = returning or names
        programs = [program_of(data, file, n, module if n == names[0] else None) for n in names]
    except Unreadable as error:
        raise UsageError(f"Cannot load {path}. {error}") from None
    return Functions(**{program.name: FixedFunction(program) for program in programs})


def _crashes_reader(data: bytes) -> bool:
    """MLIR trusts the bytecode that it reads, so another process tries it first."""
    code = "import sys; from lockstep.sources.stablehlo import modules as m"
    code += "; m.text_of(m.read(sys.stdin.buffer.read()), False)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], input=data, env=environment, capture_output=True, check=False
    )
    return done.returncode < 0


def program_of(
    data: bytes, file: str = "", entry: str = "main", parsed: Any = None
) -> StableHloProgram:
    """`parsed` may be changed. Raises `Unreadable` if no inputs could give a reference result."""
    from lockstep.sources.stablehlo import modules

    module = modules.read(data, file) if parsed is None else parsed
    modules.refuse_other_dialects(module)
    arguments, results = modules.signature(module, entry)
    changes = ["its sharding annotations removed"] * modules.remove_sharding(module)
    if not results:
        raise Unreadable(f"@{entry} returns nothing, so there is nothing to compare.")
    if entry != "main" or not modules.is_public(modules.functions_of(module)[entry]):
        modules.make_main(module, entry)
        changes.append("@main made public" if entry == "main" else f"@{entry} renamed to @main")
    program = StableHloProgram(
        entry,
        tuple(Slot("argument", spec) for spec in arguments),
        tuple(f"out[{index}]" if results[1:] else "out" for index in range(len(results))),
        modules.text_of(module).encode() if changes else data,
        tuple(results),
        file,
        tuple(changes),
    )
    program.inside.module = module
    if program.inside.block:
        program.inside.check_custom_calls()
    return program
