"""What a backend implements. All of it runs in a worker process."""

from __future__ import annotations

import abc
import hashlib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar

from lockstep.arrays import Array, Spec, to_bytes, write_mlir_literal
from lockstep.backends.cache import Cache
from lockstep.model_source import Source
from lockstep.outcome import Stage

SIGNATURE = "signature"
"""The form that gives a backend only the types, for one that has its program already."""


class StageError(Exception):
    """A failure that a backend can explain. Any other exception fails the current stage too."""

    ends_worker = False
    """Whether the backend can do nothing more, so that the next call needs a new worker."""

    def __init__(
        self,
        stage: Stage,
        summary: str,
        log: str = "",
        *,
        op: str | None = None,
        evidence: Path | None = None,
        reproduce: Sequence[str] = (),
        signal: str = "",
    ) -> None:
        super().__init__(summary)
        self.stage, self.log, self.op, self.signal = stage, log, op, signal
        self.evidence, self.reproduce = evidence, tuple(reproduce)


@dataclass(frozen=True)
class Info:
    """A backend that can run here."""

    version: str
    device: str
    embeds_weights: bool = False
    """Whether programs should hold their read-only weights, instead of taking them as inputs."""
    shapes: str = ""
    """For IREE, the route: `static` or `dynamic`."""
    converts_files: bool = False
    """Whether it takes a model on disk as it is, through `Program.source`."""
    opens: Sequence[str] = ()
    """The kinds of `Source` that it runs from their own files, as users would, with no export."""
    through: Mapping[str, str] = field(default_factory=dict)
    """For a form that it converts itself: the converter, as the route should name it."""
    calibrates: bool = False
    """Whether it needs samples of a program's inputs to compile it, in `Program.calibration`."""
    is_remote: bool = False
    """Whether its programs run at the end of a launcher."""
    is_emulated: bool = False
    """Whether they run under an emulator, whose times mean nothing."""
    may_flush_float16: bool = False
    """Whether its float16 arithmetic may give zero for subnormals, as IREE's and XNNPACK's do on
    aarch64."""
    quirks: Sequence[str] = ()
    """The names of known habits that it has, from the table in docs/reference/referee.md, beyond
    those of the built-in backend that its class derives from."""
    weight_copies: Mapping[str, float] = field(default_factory=dict)
    """For a form, how many copies of a large model's weights it makes at its peak, if not one. The
    copy that all processes map does not count."""


@dataclass(frozen=True)
class Context:
    """What the worker provides to a backend."""

    cache: Cache
    scratch: Path
    """A private folder, removed when the test process ends."""


@dataclass(frozen=True)
class Program:
    """A pure function with fixed input shapes.

    Lockstep holds the variables: it passes those that a program needs after the arguments, and
    takes their new values from after the outputs. So a backend keeps no state of its own.
    """

    name: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    template: str = ""
    """The StableHLO module, with the embedded weights still as parameters of `main`."""
    weights: Mapping[int, Array] = field(default_factory=dict)
    """The value to embed for each such parameter."""
    saved_model: Path | None = None
    """Its `serving_default` signature maps `input_0`, ... to `output_0`, ..."""
    arguments: int | None = None
    """With dynamic shapes, how many of the inputs `main` takes. `set_state` takes the others."""
    results: int | None = None
    """With dynamic shapes, how many outputs `main` gives. `get_state` gives the others."""
    explain: bool = True
    """Whether a failure will be shown to the user, and so is worth extra work to explain."""
    source: Source | None = None
    """The model on disk, for a backend that converts or opens it. The inputs are the arguments."""
    keeps_state: bool = False
    """Whether it is a file whose function writes variables. Such a file holds them itself."""
    calibration: Path | None = None
    """A `.npz` file, whose `arr_0`, `arr_1`, ... are the inputs of one sample after another."""
    compiler_options: str = ""
    """The `compiler_options` that the user gave `jax.jit`, as JSON."""
    form: str = "stablehlo"
    """Which of the backend's `forms` it is in."""
    folder: Path | None = None
    """The files of a form that is not text."""

    @property
    def onnx_file(self) -> str:
        """For the form `onnx`. Its graph takes `inputs` in order. It returns `outputs` in order,
        unless there is a `source`, which names them."""
        return self.source.path if self.source else f"{self.folder}/model.onnx"

    @property
    def stablehlo(self) -> str:
        """The StableHLO module. Its `main` takes `inputs` and returns `outputs`, in order."""
        text = io.StringIO()
        self.write_stablehlo(text)
        return text.getvalue()

    def write_stablehlo(self, file: IO[str]) -> None:
        """Writes `stablehlo` without holding the weights' text in memory."""
        header = re.search(r"func\.func @main\((.*)\)( -> .*\{\n)", self.template)
        if not self.weights or not header:
            file.write(self.template)
            return
        parameters = header[1].split(", ")
        kept = [text for index, text in enumerate(parameters) if index not in self.weights]
        file.write(f"{self.template[: header.start(1)]}{', '.join(kept)}){header[2]}")
        for index, value in self.weights.items():
            name, type_ = parameters[index].split(": ")
            file.write(f"    {name} = stablehlo.constant dense<")
            write_mlir_literal(file, value)
            file.write(f"> : {type_}\n")
        file.write(self.template[header.end() :])

    @property
    def fingerprint(self) -> str:
        """A hash of `stablehlo`, for cache keys."""
        digest = hashlib.sha256(self.template.encode())
        for index, value in self.weights.items():
            digest.update(f"\n{index} {value.nbytes}\n".encode())
            digest.update(to_bytes(value).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Switch:
    """Something that a backend does to a program, and that can be turned off."""

    name: str
    options: Mapping[str, Any]
    """The backend's options that turn it off."""
    setting: str
    """How users turn it off in their own code. Empty if it is only an experiment."""
    step: str = "optimiser"
    """The step of the route that it is part of, such as `conversion` or `runtime`."""


@dataclass(frozen=True)
class Converted:
    """The file that a backend has made of a program, for a look at its layers."""

    contents: bytes | str
    """Or its path."""
    suffix: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    """The names that its converter was given, in the program's order."""
    signature: str = ""
    keep_float: Sequence[str] = ()
    """What its converter was told not to quantise."""


class Executable(abc.ABC):
    """A compiled program."""

    notes: tuple[str, ...] = ()
    """How it runs, where that varies. Shown with the result."""

    known_limits: tuple[str, ...] = ()
    """Limits of the device that this program may run into. Shown only with a mismatch."""

    cautions: tuple[str, ...] = ()
    """Warnings for whoever ships it. They cast no doubt on the verdict."""

    scheme = ""
    """How it is quantised, if it is. It is then judged by its quality, and not by the referee."""

    untested = ""
    """Why its result says nothing about the backend, and what would change that."""
    converted: Converted | None = None

    def current_file(self, inputs: Sequence[Array]) -> Executable:
        """The executable that would run these inputs, for one that has several."""
        return self

    @abc.abstractmethod
    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Returns the program's outputs, in order.

        The inputs are read-only. A variable that has not changed since the last run arrives as
        the same object, so its device copy may be kept.
        """

    def restart(self) -> None:  # noqa: B027
        """For a program that `keeps_state`: puts its variables back to their initial values."""

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """What `lockstep bench` times: a function that runs the program once, and waits for it.

        Put the inputs on the device here, and leave the outputs there, to keep transfers out.
        """
        return lambda: self.run(inputs)


def order_caution(what: str, in_signature: Sequence[str], in_file: Sequence[str]) -> list[str]:
    if list(in_signature) == list(in_file):
        return []
    return [
        f"by position the file's {what} are ({', '.join(in_file)}), and the signature's are "
        f"({', '.join(in_signature)}). Bind them by name in your app"
    ]


class Backend(abc.ABC):
    form: ClassVar[str | tuple[str, ...]] = "stablehlo"
    """The form in which it takes programs, or several with the best first."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its options, with their defaults. A variant in lockstep.toml may set these and no others."""

    spins_when_idle = False
    """Whether it has threads that wait in a busy loop. Its worker is then paused between calls."""

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self.options = {**self.defaults, **options}
        self.context = context

    @abc.abstractmethod
    def probe(self) -> Info:
        """Called once, first. Raises `StageError(Stage.UNAVAILABLE, ...)` with what to install."""

    @abc.abstractmethod
    def compile(self, program: Program) -> Executable: ...

    def variations(self) -> Sequence[Mapping[str, Any]]:
        """Other values of its options that should give the same results. Called after `probe`.

        `lockstep fuzz` takes turns with them, and `lockstep bisect --flags` tries each.
        """
        return ()

    def switches(self, program: Program) -> Sequence[Switch]:
        """The optimisations that change this program, with the smallest first.

        After a wrong result, Lockstep turns each off in turn, and names the first that cures it.
        One with no options comes last, and is what is left if none does.
        """
        return ()

    def describe(self, program: Program) -> Mapping[str, Any]:
        """How this program is built and run, as JSON, for bundles and bug reports."""
        return {}
