"""Reads the JSON file that switches tensor dumps on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError, unknown
from lockstep.settings import options
from lockstep.textfile import read_json

Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class DumpConfig:
    path: Path
    net_name: str | None = None
    iteration: Ranges | None = None
    kernels: tuple[str, ...] = ()
    input_output: str = "both"
    saved_data: str = "full"
    mode: str = "sync"

    def wants_iteration(self, iteration: int) -> bool:
        return self.iteration is None or any(a <= iteration <= b for a, b in self.iteration)

    def wants_op(self, name: str, op_type: str) -> bool:
        """A kernel is an op's name or type, or a regex that matches the whole of either."""
        return not self.kernels or any(
            kernel == text or re.fullmatch(kernel, text)
            for kernel in self.kernels
            for text in (name, op_type)
        )


def _iterations(value: Any, base: Path) -> Ranges | None:
    text = options.name(value, base)
    if text == "all":
        return None
    ranges = []
    for part in text.split("|"):
        found = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise UsageError(
                f'{part!r} is no number or rising range. Write "all", or like "0|5-8".'
            )
        ranges.append((int(found[1]), int(found[2] or found[1])))
    return tuple(ranges)


def _kernels(value: Any, base: Path) -> tuple[str, ...]:
    kernels = tuple(
        options.text(item, base) for item in (value if isinstance(value, list) else [value])
    )
    for kernel in kernels:
        try:
            re.compile(kernel)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise UsageError(
                f"{kernel[:200]!r} is no op name or regex: {error}. "
                "Write, for example, MatMul or dense.*"
            ) from None
    return () if kernels == ("all",) else kernels


_PARSERS: dict[str, options.Parser] = {
    "path": options.path,
    "net_name": options.text,
    "iteration": _iterations,
    "kernels": _kernels,
    "input_output": options.one_of("both", "input", "output"),
    "saved_data": options.one_of("tensor", "statistic", "full"),
    "mode": options.one_of("sync", "async"),
}


def load(path: Path) -> DumpConfig:
    data, values = read_json(path), {}
    for key, value in data.items() if isinstance(data, dict) else ():
        if key not in _PARSERS:
            raise UsageError(f"{path}: {unknown('key', key, _PARSERS)}")
        values[key] = options.Option(key, _PARSERS[key], "").read(
            value, path.parent, f"{path}: {key}"
        )
    if "path" not in values:
        raise UsageError(f'{path} must say where the dump goes, as in {{"path": "dump"}}.')
    return DumpConfig(**values)
