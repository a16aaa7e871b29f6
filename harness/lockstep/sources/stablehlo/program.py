"""A StableHLO module as a program. It can be loaded, saved and exported without jaxlib."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lockstep.arrays import Array, DType, Spec
from lockstep.ir.ops import Block, Node, ProgramError
from lockstep.ir.program import (
    OPEN_STABLEHLO,
    STABLEHLO,
    Export,
    Exported,
    ExportError,
    Program,
    Runner,
    Values,
)
from lockstep.outcome import Outcome, State
from lockstep.sources.stablehlo import BYTECODE, INSTALL, is_installed

if TYPE_CHECKING:
    from lockstep.sources.stablehlo.ops import Contents

_FILE = "main.mlir"


@dataclass(frozen=True, eq=False)
class StableHloProgram(Program):
    data: bytes
    """Text, bytecode or a portable artifact. Its `main` takes the slots."""
    results: tuple[Spec, ...]
    file: str = ""
    """For a text as the user typed it: the path, which its ops take as their location."""
    changes: tuple[str, ...] = ()
    """How it differs from what the user gave."""
    compiler_options: str = ""
    """Those that the user gave `jax.jit`, as JSON."""

    format: ClassVar[str] = "stablehlo"
    forms: ClassVar[tuple[str, ...]] = STABLEHLO, OPEN_STABLEHLO

    @functools.cached_property
    def inside(self) -> Contents:
        from lockstep.sources.stablehlo.ops import Contents

        return Contents(self.data, self.file)

    @functools.cached_property
    def main(self) -> Block:
        from lockstep.sources.stablehlo.ops import WholeModule

        if isinstance(block := self.inside.block, Block) and not self.inside.is_dynamic:
            return block
        op = WholeModule(self.inside, [slot.spec for slot in self.slots], self.results)
        inputs = [f"in{index}" for index in range(len(self.slots))]
        outputs = [f"out{index}" for index in range(len(self.results))]
        return Block(inputs, [Node(op, inputs, outputs)], outputs)

    @property
    def output_types(self) -> Sequence[str]:
        return [spec.dtype for spec in self.results]

    @property
    def holds_stablehlo(self) -> bool:
        return True

    @property
    def why_closed(self) -> str:
        return why if isinstance(why := self.inside.block, str) else ""

    def cut(self, block: Block, **fields: Any) -> Program:
        from lockstep.sources.stablehlo.ops import module_of

        arguments = [slot.spec for slot in fields["slots"]]
        if not self.why_closed:
            text, results = module_of(block, arguments)
            return replace(self, **fields, data=text.encode(), results=tuple(results), file="")
        pairs = zip(self.arguments, arguments, strict=True)
        if not all(own.admits(given.shape) for own, given in pairs):
            raise ProgramError("The module does not take other shapes.")
        return replace(self, **fields)

    def _text(self) -> str:
        if not self.data.startswith(BYTECODE):
            return self.data.decode()
        from lockstep.sources.stablehlo import modules

        return modules.text_of(self.inside.module)

    def export(self, request: Export) -> Exported:
        results, changes, text = self.results, self.changes, ""
        sizes = (size for spec in (*self.arguments, *results) for size in spec.shape or ())
        if request.form == STABLEHLO and not is_installed() and None in sizes:
            raise ExportError(f"It has open dimensions. To set them, install {INSTALL}")
        if request.form == STABLEHLO and is_installed():
            if self.inside.is_dynamic and not self.why_closed:
                from lockstep.sources.stablehlo import modules

                module = self.inside.fixed(request.values)[0]
                text, results = modules.text_of(module), tuple(modules.signature(module)[1])
                changes += ("its open dimensions set for each call",)
        return Exported(
            range(len(self.slots)),
            [replace(spec, name=path) for spec, path in zip(results, self.outputs, strict=True)],
            f"your own StableHLO, {'with ' + ', and '.join(changes) if changes else 'unchanged'}",
            text or self._text(),
            compiler_options=self.compiler_options,
        )

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        (folder / _FILE).write_text(self._text(), "utf-8", newline="")
        own = {key: getattr(self, key) for key in ("file", "changes", "compiler_options")}
        return {**own, "results": [*map(asdict, self.results)]}

    @classmethod
    def load(cls, folder: Path, facts: Mapping[str, Any], **fields: Any) -> StableHloProgram:
        return cls(
            **fields,
            data=(folder / _FILE).read_bytes(),
            results=tuple(map(Spec.from_json, facts["results"])),
            file=facts["file"],
            changes=tuple(facts["changes"]),
            compiler_options=facts["compiler_options"],
        )

    def contents(self) -> Iterable[bytes]:
        return self.data, self.compiler_options.encode()

    def runner(self, is_timed: bool = False) -> Runner | None:
        return _OnXla(replace(self)) if is_timed else None

    def cast(self, array: Array, dtype: DType) -> Array:
        from lockstep.sources.stablehlo.kernels import flushed

        return flushed(flushed(array).astype(dtype))

    def run_stablehlo(
        self,
        runner: Literal["xla", "interpreter"],
        text: str,
        inputs: Sequence[Array],
        outputs: Any,
    ) -> Sequence[Array]:
        from lockstep.sources.stablehlo import other_runners

        if runner == "xla":
            return other_runners.OnXla(lambda: text).run(inputs)
        return other_runners.on_reference_interpreter(text, inputs)


class _OnXla:
    """Nobody ships the NumPy kernels, so XLA is timed in their place."""

    def __init__(self, program: StableHloProgram) -> None:
        self._program, self._compiled = program, dict[object, Any]()

    def _for(self, values: Sequence[Any]) -> Any:
        from lockstep.sources.stablehlo.other_runners import OnXla

        text = functools.partial(self._program.inside.text, values)
        return self._compiled.setdefault(tuple(value.shape for value in values), OnXla(text))

    def run(self, args: Sequence[Array], state: State) -> Outcome:
        values = self._program.values(args, state)
        return Outcome(tuple(self._for(values).run(values)))

    def prepare(self, args: Sequence[Array], state: State) -> Callable[[], object]:
        values = self._program.values(args, state)
        return self._for(values).prepare(values)  # type: ignore[no-any-return]
