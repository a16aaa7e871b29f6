"""The user's own `torch.compile`, on the CPU."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from lockstep.arrays import Array
from lockstep.backends import from_torch
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError, Switch
from lockstep.console import plural
from lockstep.errors import first_line
from lockstep.ir.program import TORCH_MODULE
from lockstep.outcome import Stage

_NOT_COMPILED = (
    "torch.compile compiled none of it, and ran it all in eager mode. Run it with "
    "TORCH_LOGS=graph_breaks to see why, and check that TORCH_COMPILE_DISABLE is not set."
)


class _Compiler:
    """What `torch.compile` would use as its backend. It also counts the graphs that run."""

    def __init__(self, torch: Any, options: Mapping[str, Any]) -> None:
        self.runs, self._torch = 0, torch
        how = options["mode"] or None, options["options"] or None, options["dynamic"]
        if options["backend"] == "inductor":
            self._compile = torch._TorchCompileInductorWrapper(*how)
        else:
            self._compile = torch._TorchCompileWrapper(options["backend"], *how)

    def __call__(self, graph: Any, examples: Any) -> Callable[..., Any]:
        compiled = self._compile(graph, examples)

        def counted(*args: Any) -> Any:
            self.runs += 1
            return compiled(*args)

        return counted


class Inductor(Backend):
    form = TORCH_MODULE
    defaults: ClassVar[Mapping[str, Any]] = {
        "backend": "inductor",
        "mode": "",
        "options": {},
        "dynamic": None,
        "fullgraph": False,
    }
    """The arguments of `torch.compile`."""

    def probe(self) -> Info:
        # It then uses the user's own cache. With an empty one, its first compile takes 20 s.
        tempfile.tempdir = str(self.context.scratch.parents[1])
        self.torch = torch = from_torch.import_torch()
        builder = importlib.import_module("torch._inductor.cpp_builder")
        try:
            builder.get_cpp_compiler()
        except Exception:  # Its errors have no common base of their own.
            summary = "Inductor needs a C++ compiler. Install g++, or name one in CXX."
            raise StageError(Stage.UNAVAILABLE, summary) from None
        # Past its limit, it would go back to eager mode with only a line in a log.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        torch._dynamo.config.suppress_errors = False
        torch._inductor.config.compile_threads = 1
        self.compiler, self._current = _Compiler(torch, self.options), object()
        return Info(
            f"PyTorch {torch.__version__}",
            "CPU",
            True,
            through={TORCH_MODULE: "torch.compile"},
            weight_copies={TORCH_MODULE: 0},
        )

    def compile(self, program: Program) -> Executable:
        return _Compiled(self, from_torch.callee_of(program))

    def compiled(self, function: Any, owner: object) -> Any:
        """Calls of one model share what is compiled, so a second shape makes its size dynamic, as
        it does for the user. Another model starts afresh, whatever code it shares."""
        if owner != self._current:
            self.torch._dynamo.reset()
            self._current = owner
        how = {key: self.options[key] for key in ("dynamic", "fullgraph")}
        return self.torch.compile(function, backend=self.compiler, **how)

    def switches(self, program: Program) -> Sequence[Switch]:
        def instead(name: str, step: str, backend: str) -> Switch:
            options = {"backend": backend, "mode": "", "options": {}}
            return Switch(name, options, f'give torch.compile backend="{backend}"', step)

        unmatched = {"options": {**self.options["options"], "pattern_matcher": False}}
        setting = 'give torch.compile options={"pattern_matcher": False}'
        return [
            Switch("Inductor's pattern matcher", unmatched, setting),
            instead("Inductor's generated code", "optimiser", "aot_eager_decomp_partition"),
            instead("Inductor's decompositions", "conversion", "aot_eager"),
            instead("AOTAutograd", "conversion", "eager"),
            Switch("Dynamo", {}, "", "export"),
        ]


class _Compiled(Executable):
    def __init__(self, backend: Inductor, callee: Any) -> None:
        self._backend, self._callee, call = backend, callee, callee.program.call
        self._owner = (call.target.body, call.target.shared) if call else callee.code[0]

    def _prepare(self, inputs: Sequence[Array], is_timed: bool = False) -> Any:
        wrap = functools.partial(self._backend.compiled, owner=self._owner)
        return self._callee.prepare(inputs, wrap, is_timed)

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return self._prepare(inputs, True)[0]  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        (call, read), compiler = self._prepare(inputs), self._backend.compiler
        dynamo, compiler.runs = self._backend.torch._dynamo, 0
        try:
            results = call()
        except dynamo.exc.BackendCompilerFailed as error:
            raise from_torch.refusal("Inductor", error.inner_exception, self._callee) from None
        except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
            raise from_torch.refusal("torch.compile", error, self._callee) from None
        except Exception as error:
            raise StageError(Stage.RUN, first_line(error), str(error)) from None
        has_ops = bool(self._callee.program.graph["nodes"])
        self.untested = _NOT_COMPILED * (has_ops and not compiler.runs)
        breaks = f"it has graph breaks: {plural(compiler.runs, 'compiled graph')} ran"
        self.notes = (breaks,) * (compiler.runs > 1)
        return read(results)  # type: ignore[no-any-return]
