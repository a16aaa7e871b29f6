"""Reads a pack, and gives the outputs that a device recorded for it as a backend's results.

docs/reference/formats.md describes the format. A pack has been to a device and back, so nothing
in it is trusted.
"""

import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, dtype_name, dtype_named, from_bytes, frozen, to_bytes
from lockstep.backends import litert, shipped
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError
from lockstep.backends.remote.link import printable
from lockstep.backends.remote.replies import checked, optional, where
from lockstep.backends.wire import DTYPE, InvalidMessage
from lockstep.errors import UsageError, first_line
from lockstep.model_source import files_of
from lockstep.outcome import Stage
from lockstep.textfile import read_json

FORMAT_VERSION = 1
FILE_NAME, OUTPUTS, DEVICE_FILE = "pack.json", "outputs", "device.txt"
MAX_MANIFEST_BYTES = 256 << 20

_OUTPUT_NAME = re.compile(r"([0-9a-f]{8})-\d+-\d+\.(?:bin|npy)")
_NAME = re.compile(r"(?:(?:in|out)puts/)?\w[\w.-]*", re.ASCII)
_PATH = where(str, _NAME.fullmatch)
_TENSOR = {
    "name": str,
    "dtype": where(str, DTYPE.fullmatch),
    "shape": where([where(int, lambda size: size >= 0)], lambda shape: len(shape) <= 64),
    "raw": _PATH,
    "scale?": float,
    "zero_point?": int,
    "model_dtype?": where(str, DTYPE.fullmatch),
}
_MANIFEST = {
    "id": where(str, re.compile("[0-9a-f]{8}").fullmatch),
    "model": {
        **dict.fromkeys(["path", "sha256"], str),
        **{key: [str] for key in ("tags", "input_names", "output_names")},
    },
    "seed": optional(int),
    "inputs_from": optional(str),
    "is_whole": bool,
    "files": where({str: str}, lambda files: all(map(_NAME.fullmatch, files))),
    "candidate": optional({"file": _PATH, "function": str}),
    "samples": where(
        [
            {
                "function": str,
                "label": str,
                "inputs": [{**_TENSOR, "model_raw?": _PATH}],
                "inputs_sha256": str,
                "outputs": [_TENSOR],
            }
        ],
        len,
    ),
}

Entry = Mapping[str, Any]
"""A sample, or one of its tensors, as the manifest has it."""


def digest_of(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{dtype_name(array.dtype)}{array.shape}".encode())
        digest.update(to_bytes(array).data)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_digest(model: str | os.PathLike[str]) -> str:
    """Of a model's files, or of the Python file that builds it."""
    file, _, name = str(model).rpartition(":")
    is_code = file.endswith(".py")
    path = Path(file if is_code else model)
    digest = hashlib.sha256(name.encode() * is_code)
    for own in files_of(path.parent if path.name == "saved_model.pb" else path):
        try:
            digest.update(file_digest(own).encode())
        except OSError as error:
            raise UsageError(f"Cannot read {own}: {error.strerror}. Name the model.") from None
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Pack:
    folder: Path
    manifest: Entry

    @classmethod
    def read(cls, folder: Path) -> "Pack":
        """`folder` is the pack, its manifest or its folder of outputs."""
        if folder.name in (OUTPUTS, FILE_NAME) and (folder.parent / FILE_NAME).is_file():
            folder = folder.parent
        if not (path := folder / FILE_NAME).is_file():
            raise UsageError(
                f"{folder} has no {FILE_NAME}. Give the folder that `lockstep pack` wrote, with "
                f"the device's files in its {OUTPUTS}/."
            )
        data = read_json(path, MAX_MANIFEST_BYTES)
        version = data.get("format_version") if isinstance(data, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}. Upgrade Lockstep to read it.")
        try:
            return cls(folder, checked(data, {"format_version": int, **_MANIFEST}, "its content"))
        except InvalidMessage as error:
            raise UsageError(f"{path} is damaged: {error}. Copy it again.") from None

    def samples(self, function: str) -> list[Entry]:
        return [sample for sample in self.manifest["samples"] if sample["function"] == function]

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(sample["function"] for sample in self.manifest["samples"]))

    @property
    def device(self) -> str:
        path = self.folder / OUTPUTS / DEVICE_FILE
        if not path.is_file():
            return "a device"
        with path.open(errors="replace") as file:
            return " ".join(printable(file.readline(200)).split()) or "a device"

    def inputs(self, sample: Entry) -> list[Array]:
        """In the model's own types."""
        values = []
        for tensor in sample["inputs"]:
            if "model_raw" in tensor:
                tensor = {**tensor, "raw": tensor["model_raw"], "dtype": tensor.get("model_dtype")}
            values.append(frozen(np.array(self._read(self.folder / tensor["raw"], tensor))))
        if digest_of(values) != sample["inputs_sha256"]:
            names = ", ".join(tensor["raw"] for tensor in sample["inputs"])
            raise UsageError(f"In {self.folder}, an input has changed: {names}. Pack it again.")
        return values

    def outputs(self, sample: Entry) -> list[Array]:
        """In the model's own types. Raises `UsageError` with the name of a file that is no use."""
        return [self._output(tensor) for tensor in sample["outputs"]]

    def _output(self, tensor: Entry) -> Array:
        raw = self.folder / tensor["raw"]
        found = [self._read(p, tensor) for p in (raw, raw.with_suffix(".npy")) if p.exists()]
        if not found:
            raise UsageError(f"{raw} is missing.")
        if len(found) > 1 and digest_of(found[:1]) != digest_of(found[1:]):
            raise UsageError(f"{raw} differs from the .npy file beside it. Delete the older one.")
        if "scale" in tensor and "model_dtype" in tensor and found[0].dtype.kind in "iu":
            details = {"quantization": (tensor["scale"], tensor.get("zero_point", 0))}
            return litert.dequantised(found[0], details).astype(dtype_named(tensor["model_dtype"]))
        return found[0]

    @staticmethod
    def _read(path: Path, tensor: Entry) -> Array:
        """Files are mapped, so a size that a file only claims takes no memory."""
        try:
            if not path.is_file():
                raise UsageError(f"{path} is missing, or is no plain file.")
            if path.suffix == ".npy":
                return _with_type(np.lib.format.open_memmap(path, "r"), tensor["dtype"])
            size, count = path.stat().st_size, math.prod(tensor["shape"])
            wanted = count * dtype_named(tensor["dtype"]).itemsize
            data = np.memmap(path, mode="r") if size else np.zeros(0, np.uint8)
            if tensor["dtype"] == "string" and size >= wanted:
                wanted += int(data[:wanted].view("<u8").sum())
            if size != wanted:
                raise UsageError(
                    f"{path} is {'cut short' if size < wanted else 'too long'}: it has {size:,} "
                    f"bytes, and {tensor['name']} ({tensor['dtype']}, {tensor['shape']}) has "
                    f"{wanted:,}."
                )
            return from_bytes(np.asarray(data), tensor["dtype"], tensor["shape"])
        except UsageError:
            raise
        except Exception as error:  # NumPy's reader of a damaged header raises many kinds.
            raise UsageError(f"{path} is cut short or damaged: {first_line(error)}.") from None

    def check_outputs(self, functions: Sequence[str]) -> None:
        """Refuses a folder in which any output is missing, cut short, or from another pack."""
        for name, digest in self.manifest["files"].items():
            if (path := self.folder / name).is_file() and file_digest(path) != digest:
                raise UsageError(f"In {self.folder}, an input has changed: {name}. Pack it again.")
        folder, own = self.folder / OUTPUTS, self.manifest["id"]
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
        others = [n for n in names if (found := _OUTPUT_NAME.fullmatch(n)) and found[1] != own]
        problems = [f"{folder / name} is from another pack. This one is {own}." for name in others]
        for sample in itertools.chain(*map(self.samples, functions)):
            for tensor in sample["outputs"]:
                try:
                    self._output(tensor)
                except UsageError as error:
                    problems.append(str(error))
        if problems:
            more = [f"And {len(problems) - 8} more."] * (len(problems) > 8)
            lines = "".join(f"\n  {line}" for line in [*problems[:8], *more])
            raise UsageError(
                f"The recorded outputs cannot be judged.{lines}\nRun this pack on the device, and "
                f"put only what it wrote into {folder}."
            )

    @property
    def stamp(self) -> str:
        """Changes when an output does."""
        files = (self.folder / FILE_NAME, *sorted((self.folder / OUTPUTS).iterdir()))
        times = [(file.name, file.stat().st_ctime_ns) for file in files if file.is_file()]
        return hashlib.sha256(repr(times).encode()).hexdigest()


def _with_type(stored: Array, dtype: str) -> Array:
    """IREE writes every integer as a signed one, and other tools may write big-endian files."""
    value = np.asarray(stored).astype(stored.dtype.newbyteorder("="), copy=False)
    if value.dtype.kind == "S":
        return value.astype(object)
    is_unsigned = f"u{value.dtype.name}" == dtype
    return value.view(dtype) if is_unsigned else value


class Recorded(Backend):
    form = "signature"
    defaults: ClassVar[Mapping[str, Any]] = {"folder": ""}

    def probe(self) -> Info:
        self._pack = pack = Pack.read(Path(self.options["folder"]))
        self._file: Backend | None = None
        """Reads the file that the device ran, for its scheme and its fair bar."""
        candidate = pack.manifest["candidate"] or {"file": ""}
        kinds = {".tflite": shipped.TfLiteFile, ".onnx": shipped.OnnxFile}
        if kind := kinds.get(Path(candidate["file"]).suffix):
            options = {**candidate, "file": str(pack.folder / candidate["file"])}
            self._file = kind(options, self.context)
            self._file.probe()
        version, device = f"pack {pack.manifest['id']}", f"recorded on {pack.device}"
        return Info(version, device, may_flush_float16=True)

    def describe(self, program: Program) -> Mapping[str, Any]:
        if not self._file:
            return {}
        return {**self._file.describe(program), "file": self._file.options["file"]}

    def compile(self, program: Program) -> Executable:
        file = self._file.compile(program) if self._file else None
        return _Playback(self._pack, program, file)


@dataclasses.dataclass
class _Playback(Executable):
    pack: Pack
    program: Program
    file: Executable | None

    def __post_init__(self) -> None:
        self.scheme = self.file.scheme if self.file else ""
        self.notes = (f"recorded on {self.pack.device}",)
        name = self.program.name
        own = (f for f in self.pack.functions if name == f or name.endswith(f".{f}"))
        self._samples = self.pack.samples(max(own, key=len, default=""))
        self.restart()

    def restart(self) -> None:
        alike: dict[str, list[Entry]] = {}
        for sample in self._samples:
            alike.setdefault(sample["inputs_sha256"], []).append(sample)
        # Samples with equal inputs take turns, so that each one's outputs are judged.
        self._turns = {digest: itertools.cycle(own) for digest, own in alike.items()}
        self._in_order = iter(self._samples)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        digest = digest_of(inputs)
        source = self._in_order if self.program.keeps_state else self._turns.get(digest, iter(()))
        if not (sample := next(source, None)) or sample["inputs_sha256"] != digest:
            raise StageError(Stage.UNAVAILABLE, f"{self.pack.folder} has no record of this call.")
        return self.pack.outputs(sample)
