"""Finds PyTorch's modules, its exported programs, and `.pt2` files."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.ir.models import Decoder, Format, Function, OpenOptions
from lockstep.ir.program import Program

_PICKLE = """{} is a pickle, which can run any code as it is opened. Export the module instead:

    program = torch.export.export(module.eval(), (example_input,))
    torch.export.save(program, "model.pt2")

Or build the module in a Python file, and name that as file.py:function."""


class PyTorch(Format):
    name, title = "torch", "PyTorch"
    install = "Lockstep's torch extra. Run: pip install torch cloudpickle"
    packages = ("torch",)
    suffixes = ".pt2", ".pt", ".pth"
    folder = "aten"
    reference, backends = "torch", ("inductor",)
    preload = "torch", "torch._dynamo", "lockstep.sources.pytorch.program"

    def __init__(self) -> None:
        self._is_unused = False
        """Whether Lockstep imported PyTorch, and has not run it yet."""

    def refuse(self, path: Path) -> None:
        if path.suffix.lower() != ".pt2":
            raise UsageError(_PICKLE.format(path))

    def open(self, path: Path, options: OpenOptions) -> Any:
        from lockstep.sources.pytorch import files

        self._is_unused = False
        return files.read_file(path)

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        from lockstep.sources.pytorch.program import TorchProgram

        return TorchProgram.load(folder, facts, **fields)

    def as_function(self, value: Any) -> Function | None:
        if _is_torchs(value):
            return self.functions_of(value, False)["forward"]
        return self.trace(value, ()) if _needs_arguments(value) else super().as_function(value)

    def functions_of(self, root: Any, seeds: bool) -> dict[str, Function]:
        if not _is_torchs(root):
            return super().functions_of(root, seeds)
        from lockstep.sources.pytorch import functions

        return functions.functions_of(root)

    def trace(self, function: Callable[..., Any], args: Sequence[Any]) -> Function | None:
        if not self.is_imported:
            return None
        from lockstep.sources.pytorch import functions

        return functions.if_it_uses_torch(function, args)

    def decoder(self, model: Any, steps: int) -> Decoder | None:
        if not _is_torchs(model):
            return None
        from lockstep.sources.pytorch import decoders

        return decoders.decoder_of(model, steps)

    @contextlib.contextmanager
    def building(self, seed: int | None) -> Iterator[None]:
        self._is_unused = False
        with sys.modules["torch"].random.fork_rng([], enabled=seed is not None):
            if seed is not None:
                self.seed(seed)
            yield

    def seed(self, seed: int) -> None:
        sys.modules["torch"].default_generator.manual_seed(seed)

    def import_framework(self) -> None:
        self._is_unused |= not self.is_imported
        for name in self.preload:
            importlib.import_module(name)

    def has_started(self) -> bool:
        """OpenMP hangs in a fork of a process that has used it, and cannot say whether one has."""
        return self.is_imported and not self._is_unused


def _is_torchs(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module | torch.export.ExportedProgram))


def _needs_arguments(value: Any) -> bool:
    """Whether it is a plain function that cannot be a model's constructor, or a method of one."""
    if not inspect.isfunction(getattr(value, "func", value) if type(value) is partial else value):
        return False
    given = inspect.signature(value).parameters.values()
    needed = [p.name for p in given if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return needed[:1] not in ([], ["self"])
