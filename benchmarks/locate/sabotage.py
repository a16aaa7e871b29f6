"""IREE's interpreter, with one TensorFlow op miscompiled wherever it appears."""

import dataclasses
import re

from lockstep.backends.iree import Interpreter


def _lines_of(op, text):
    """The single-line StableHLO ops with float32 results that came from a TensorFlow op."""
    aliases = set(re.findall(rf'^(#loc\d+) = loc\("{re.escape(op)}"\)$', text, re.MULTILINE))
    links = re.findall(r"^(#loc\d+) = loc\((#loc\d+)\)$", text, re.MULTILINE)
    aliases |= {alias for alias, target in links if target in aliases}
    pattern = r"^ *(%\w+) = (?:stablehlo|chlo)\.(?!constant).*(tensor<[\dx]*f32>) loc\((#loc\d+)\)$"
    return [line for line in re.finditer(pattern, text, re.MULTILINE) if line[3] in aliases]


class Sabotaged(Interpreter):
    """With `fused_with`, the fault needs that op too, and goes once its result is returned."""

    defaults = {**Interpreter.defaults, "op": "", "fused_with": ""}  # noqa: RUF012

    def compile(self, program):
        text, partner = program.template, self.options["fused_with"]
        exposed = any(spec.name == f"{partner}:0" for spec in program.outputs)
        lines = _lines_of(self.options["op"], text)
        if lines and not (partner and (exposed or not _lines_of(partner, text))):
            line = lines[-1]
            name, type_ = line[1], line[2]
            planted = (
                f"{line[0].replace(name, '%honest', 1)}\n"
                f"%factor = stablehlo.constant dense<1.05> : {type_}\n"
                f"{name} = stablehlo.multiply %honest, %factor : {type_}"
            )
            text = text[: line.start()] + planted + text[line.end() :]
        return super().compile(dataclasses.replace(program, template=text))
