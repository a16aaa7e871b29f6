"""A program in any framework, as the rest of Lockstep sees it. NumPy only.

A source of models needs only the names below. See docs/contributing/sources.md.
"""

from lockstep.arrays import Spec
from lockstep.ir import rules
from lockstep.ir.models import Binding, FixedFunction, Format, Function
from lockstep.ir.ops import Block, Constant, Node, Op, ProgramError, Role, Site, Trait
from lockstep.ir.program import Export, Exported, ExportError, Program, Slot

__all__ = [
    "Binding",
    "Block",
    "Constant",
    "Export",
    "ExportError",
    "Exported",
    "FixedFunction",
    "Format",
    "Function",
    "Node",
    "Op",
    "Program",
    "ProgramError",
    "Role",
    "Site",
    "Slot",
    "Spec",
    "Trait",
    "rules",
]
