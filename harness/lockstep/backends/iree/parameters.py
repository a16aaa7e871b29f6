"""Keeps large weights out of a program's text, as IREE's parameters.

Parsing and folding them as constants takes `iree-compile` minutes and gigabytes. A program with
parameters is the same whatever their values are, so it also stays in the compile cache.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array, to_bytes
from lockstep.backends.interface import Program

SCOPE = "model"
NOTE = "the weights were loaded as IREE parameters, so the compiler folded none of them"


def split(program: Program) -> tuple[Program, dict[str, Array]]:
    """If its weights are large: the program that loads them by name, and their values by name."""
    header = re.search(r"func\.func @main\((.*)\)( -> .*\{)\n", program.template)
    if not header or sum(v.nbytes for v in program.weights.values()) < LARGE_WEIGHTS_BYTES:
        return program, {}
    kept: list[str] = []
    weights, named, declared, loads = {}, {}, "", ""
    for index, parameter in enumerate(header[1].split(", ")):
        (name, type_), value = parameter.split(": "), program.weights.get(index)
        # IREE changes these element types inside a program, and not in its parameters.
        if value is None or value.size <= 1 or value.dtype.kind in "bc":
            weights.update({} if value is None else {len(kept): value})
            kept.append(parameter)
            continue
        named[key := name[1:]] = value
        stored = type_.replace("xui", "xi")
        declared += (
            f'util.global private @{key} = #flow.parameter.named<"{SCOPE}"::"{key}"> : {stored} '
        )
        loads += f" {name}_stored = util.global.load immutable @{key} : {stored}"
        loads += f" {name} = stablehlo.bitcast_convert {name}_stored : ({stored}) -> {type_}"
    # All of it goes on the header's line, so that errors keep their line numbers.
    line = f"{declared}func.func @main({', '.join(kept)}){header[2]}{loads}\n"
    text = program.template[: header.start()] + line + program.template[header.end() :]
    return dataclasses.replace(program, template=text, weights=weights), named


def index_of(api: Any, named: Mapping[str, Array]) -> Any:
    """The runtime's index of these values. It copies none of them."""
    index = api.ParameterIndex()
    for key, value in named.items():
        index.add_buffer(key, to_bytes(value))
    return index


def write_archive(api: Any, named: Mapping[str, Array], path: Path) -> None:
    index_of(api, named).create_archive_file(str(path))
