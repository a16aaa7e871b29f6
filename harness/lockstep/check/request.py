"""What to check. It is validated without TensorFlow, so that a mistake shows at once."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.backends.recorded import Pack, model_digest
from lockstep.backends.registry import BackendSpec
from lockstep.check import candidates
from lockstep.check.candidates import CANDIDATE
from lockstep.check.media import ImageOptions
from lockstep.errors import UsageError, first_line, unknown
from lockstep.ir.sites import raised_at
from lockstep.record import folders
from lockstep.record.overwriting import check_outputs
from lockstep.settings import Settings
from lockstep.settings.options import words
from lockstep.sources import opening

LIMITS: dict[str, tuple[type, float, float]] = {
    "seed": (int, 0, 2**63),
    "samples": (int, 1, 10**5),
    "min_snr": (float, -1000, 1000),
    "top_k": (int, 1, 10**9),
    "min_top_k": (float, 0, 1),
    "min_cosine": (float, -1, 1),
    "max_kl": (float, 0, 1e9),
    "min_accuracy": (float, 0, 1),
    "max_accuracy_drop": (float, 0, 1),
    "min_worst_snr": (float, -1000, 1000),
    "min_worst_cosine": (float, -1, 1),
    "neighbours": (int, 1, 1000),
    "min_overlap": (float, 0, 1),
    "min_match": (float, 0, 1),
    "remedy_seconds": (float, 1, 1e6),
}

_NEED_LABELS = "min_accuracy", "max_accuracy_drop"
_THRESHOLDS = (
    *"min_snr top_k min_top_k min_cosine max_kl min_worst_snr min_worst_cosine".split(),
    *("min_overlap", "min_match", *_NEED_LABELS),
)

_NOT_WITH_RECORDED = (
    *"inputs image_size image_resize image_scale columns seed samples shape range".split(),
    *"edge_values candidate candidate_function candidate_on transpose layers remedy".split(),
    "write_test",
)


@dataclass(frozen=True)
class CheckRequest:
    """Each field is the flag of `lockstep check` that has its name."""

    model: Any
    functions: str | Sequence[str] | None = None
    tags: str | Sequence[str] | None = None
    input_names: str | Sequence[str] | None = None
    output_names: str | Sequence[str] | None = None
    allow_code: bool = False
    inputs: Any = None
    image_size: Any = None
    image_resize: str | None = None
    image_scale: Any = None
    columns: str | Sequence[str] | None = None
    seed: int | None = None
    samples: int | None = None
    shape: Any = ()
    range: Any = ()
    edge_values: bool = False
    rtol: float | None = None
    atol: float | None = None
    write_test: str | Path | None = None
    candidate: str | Path | Sequence[str | Path] | None = None
    candidate_function: str = ""
    min_snr: float | None = None
    top_k: int | None = None
    min_top_k: float | None = None
    min_cosine: float | None = None
    max_kl: float | None = None
    labels: Any = None
    min_accuracy: float | None = None
    max_accuracy_drop: float | None = None
    min_worst_snr: float | None = None
    min_worst_cosine: float | None = None
    neighbours: int | None = None
    min_overlap: float | None = None
    min_match: float | None = None
    metrics_on: str | None = None
    mask: str | None = None
    after: str | Callable[..., Any] | None = None
    transpose: Any = ()
    layers: bool = False
    remedy: str | Path | None = None
    remedy_seconds: float | None = None
    candidate_on: str | None = None
    recorded: str | Path | None = None

    @functools.cached_property
    def pack(self) -> Pack | None:
        return Pack.read(Path(self.recorded)) if self.recorded else None

    @functools.cached_property
    def candidates(self) -> dict[str, Path]:
        """By the name that each has as a backend."""
        return candidates.named(self.candidate)

    @property
    def candidate_names(self) -> list[str]:
        return [CANDIDATE] if self.recorded else list(self.candidates)

    @functools.cached_property
    def users_function(self) -> Callable[..., Any] | None:
        """That of `after`."""
        if self.after is None or callable(self.after):
            return self.after
        file, _, name = str(self.after).rpartition(":")
        if not file.endswith(".py"):
            raise UsageError(f"--after takes file.py:function, not {self.after!r}.")
        try:
            return opening.import_named(Path(file).expanduser(), name)  # type: ignore[no-any-return]
        except UsageError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}{raised_at(error)}: {first_line(error)}"
            raise UsageError(f"Cannot load {self.after}. {cause}") from None

    @property
    def has_candidate(self) -> bool:
        """The outputs that a device recorded are judged as a candidate's."""
        return bool(self.candidate or self.recorded)

    def _complete_from(self, pack: Pack) -> None:
        """Takes the model and its functions from the pack, and checks what came back."""
        if names := self.given(*_NOT_WITH_RECORDED):
            raise UsageError(
                f"--{names[0]} does not go with --recorded, which judges a whole pack."
            )
        facts = pack.manifest["model"]
        if self.model is None and ".py:" in facts["path"]:
            raise UsageError(f"The pack's model is code. To run it, name it: {facts['path']}")
        for name in words(self.functions):
            if name not in pack.functions:
                raise UsageError(f"In {pack.folder}: {unknown('function', name, pack.functions)}")
        defaults = {key: facts[key] for key in ("tags", "input_names", "output_names")}
        for key, value in {**defaults, "model": facts["path"], "functions": pack.functions}.items():
            object.__setattr__(self, key, value if not self.given(key) else getattr(self, key))
        if not self.is_on_disk or model_digest(self.model) != facts["sha256"]:
            raise UsageError(
                f"{pack.folder} was packed from another model: {facts['path']}, as it was then. "
                "Name that model, or pack this one."
            )
        pack.check_outputs(words(self.functions))

    def given(self, *names: str) -> list[str]:
        values = {name: getattr(self, name) for name in names}
        return [name for name, value in values.items() if value or type(value) in (int, float)]

    @property
    def thresholds(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in self.given(*_THRESHOLDS, "neighbours", "metrics_on", "mask")
        }

    @property
    def states_quality(self) -> bool:
        return bool(self.given(*_THRESHOLDS))

    @property
    def image_options(self) -> ImageOptions:
        return ImageOptions.of_flags(self.image_size, self.image_resize, self.image_scale)

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    @property
    def likely_sources(self) -> list[str]:
        found = (
            opening.likely_formats(self.model) if self.is_on_disk else opening.imported_formats()
        )
        if not self.is_on_disk:
            found = [own for own in found if own.as_function(self.model)][:1] or found
        return [own.name for own in found]

    def __post_init__(self) -> None:
        for name in ("model", "inputs", "labels", "write_test", "remedy", "recorded"):
            if isinstance(path := getattr(self, name), str | os.PathLike):
                if (expanded := os.path.expanduser(path)) != str(path):
                    object.__setattr__(self, name, expanded)
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, kind) and low <= value <= high):
                raise UsageError(
                    f"{name} must be a number from {low:g} to {high:g}, not {value!r}."
                )
        if self.pack:
            self._complete_from(self.pack)
        elif self.model is None:
            raise UsageError("Name a model, or a pack with --recorded.")
        if self.inputs is not None and (names := self.given("shape", "range", "edge_values")):
            raise UsageError(
                f"--{names[0]} is for generated inputs. Leave it out, or leave out --inputs."
            )
        if self.inputs is None and (
            names := self.given("image_size", "image_resize", "image_scale", "columns")
        ):
            raise UsageError(f"--{names[0]} is for your own inputs. Name them with --inputs.")
        _ = self.image_options
        if not self.candidate and (
            names := self.given("candidate_function", "candidate_on", "transpose", "remedy")
        ):
            raise UsageError(f"--{names[0]} is for a shipped file. Name one with --candidate.")
        if self.labels is None and (names := self.given(*_NEED_LABELS)):
            raise UsageError(f"--{names[0]} needs the right answers. Give them with --labels.")
        if self.labels is not None and self.inputs is None and not self.pack:
            raise UsageError("--labels is for your own inputs. Name them with --inputs.")
        if self.remedy_seconds and not self.remedy:
            raise UsageError("--remedy_seconds is for --remedy. Give that a file to write.")
        if self.remedy and len(self.candidates) > 1:
            raise UsageError("--remedy is for one --candidate.")
        if self.write_test and callable(self.after):
            raise UsageError("write_test needs after as text: file.py:function.")
        if self.remedy and os.path.lexists(self.remedy):
            raise UsageError(f"{self.remedy} exists. Delete it, or give --remedy another name.")
        if (self.states_quality or self.remedy) and self.given("rtol", "atol"):
            raise UsageError("Judge the candidate by a tolerance or by its quality, not by both.")
        if self.write_test:
            if not self.is_on_disk:
                raise UsageError("--write_test needs a model that is on disk. Save it first.")
            for path in filter(Path.exists, (Path(self.write_test), self.inputs_of_test)):
                raise UsageError(f"{path} exists. Delete it, or give --write_test another name.")

    @property
    def inputs_of_test(self) -> Path:
        path = Path(self.write_test or "")
        return path.with_name(f"{path.stem}_inputs.npz")

    def adjust(self, settings: Settings, outputs: Mapping[str, Any] | None = None) -> Settings:
        """Embeds the weights by default, and refuses an output that would change an input.

        `outputs` are those of the command that are not part of the request, by flag.
        """
        if self.is_on_disk or len(self.likely_sources) == 1:
            settings = opening.with_own_backends(settings, self.likely_sources)
        if "iree_weights" not in settings.origins:
            settings = dataclasses.replace(settings, iree_weights="constant")
        if self.is_on_disk and "artifacts_dir" not in settings.origins:
            model = Path(self.model).resolve()
            model = model.parent if model.name == "saved_model.pb" else model
            if settings.artifacts_dir.resolve().is_relative_to(model):
                elsewhere = Path(tempfile.gettempdir(), f"lockstep-{os.getuid()}")
                settings = dataclasses.replace(settings, artifacts_dir=elsewhere)
        inputs = [("the model", self.model), ("--inputs", self.inputs)]
        inputs += [("--candidate", file) for file in self.candidates.values()]
        inputs += [("--labels", self.labels), ("--after", self.after)]
        if self.pack:
            own = ("pack.json", "inputs", "outputs")
            inputs += [("--recorded", self.pack.folder / name) for name in own]
        files = {"--remedy": self.remedy, "--write_test": self.write_test, **(outputs or {})}
        files["the inputs of --write_test"] = self.write_test and self.inputs_of_test
        check_outputs(files, inputs, settings, runs_code=callable(self.inputs))
        folders.check_writable(settings.artifacts_dir)
        if self.remedy and not os.access(Path(self.remedy).absolute().parent, os.W_OK):
            raise UsageError(
                f"Cannot write {self.remedy}. Give --remedy a path in a folder that exists."
            )
        return settings

    def backends(self, settings: Settings, named: bool) -> dict[str, BackendSpec]:
        """The reference first. A candidate replaces the selection, unless backends are `named`."""
        specs = registry.specs_of(settings, None if named or not self.has_candidate else ())
        if self.candidate:
            options = {"function": self.candidate_function, **candidates.transposes(self.transpose)}
            for name, file in self.candidates.items():
                specs[name] = candidates.backend_for(name, file, settings).with_options(**options)
                if self.candidate_on:
                    specs[name] = candidates.placed(specs[name], self.candidate_on, settings)
        elif self.pack:
            specs[CANDIDATE] = BackendSpec(
                CANDIDATE,
                registry.RECORDED,
                options=registry.Options({"folder": str(self.pack.folder.absolute())}),
                shared=registry.Options({"built": self.pack.stamp}),
                origin="--recorded",
            ).with_settings(settings)
        targets = list(specs.values())[1:]
        flags = self.given(*_THRESHOLDS, "neighbours", "mask", "after")
        if flags and not (self.has_candidate or any(s.options.get("quantize") for s in targets)):
            raise UsageError(f"--{flags[0]} is for a shipped file. Name one with --candidate.")
        if self.layers and not any(spec.has_layers for spec in targets):
            raise UsageError(
                "--layers is for a .tflite or an .onnx file. Name one with --candidate, or select "
                "the backend tflite or onnxruntime."
            )
        if len(specs) < 2:
            raise UsageError(
                f"{next(iter(specs))} is the reference. Select a backend to compare with it."
            )
        return specs
