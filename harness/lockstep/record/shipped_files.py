"""Copies the file that a backend runs into a bundle, so that it replays on another machine."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message

from lockstep.backends import recorded
from lockstep.backends.registry import RECORDED, BackendSpec
from lockstep.errors import UsageError
from lockstep.model_source import files_of
from lockstep.record.call import Call
from lockstep.record.folders import safe_name

FOLDER = "shipped"


def copy_into(bundle: Path, spec: BackendSpec, call: Call) -> dict[str, str]:
    """Returns the options that name the copy, as paths in the bundle. A file that is gone is left
    out, and `replay` then says so."""
    copy = Path(FOLDER, safe_name(spec.name))
    if spec.factory == RECORDED:
        # Outputs that depend on earlier calls cannot be judged without the rest of their pack.
        source = Path(spec.options["folder"])
        names = [] if call.program.written else _of_pack(source, call)
        options = {"folder": str(copy)}
    elif spec.is_shipped_file and (file := Path(spec.options["file"])).exists():
        source, names = file.parent, parts_of(file)
        options = {"file": str(copy / file.name)}
    else:
        return {}
    for name in dict.fromkeys(names):
        if not Path(name).is_absolute() and ".." not in Path(name).parts:
            with contextlib.suppress(FileNotFoundError):
                (bundle / copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, bundle / copy / name)
    return options if names else {}


def _of_pack(folder: Path, call: Call) -> list[str]:
    """Its manifest, the file that the device ran, and the outputs for this call's inputs."""
    try:
        manifest, digest = recorded.Pack.read(folder).manifest, recorded.digest_of(call.args)
    except UsageError:
        return []
    own = (sample for sample in manifest["samples"] if sample["inputs_sha256"] == digest)
    stems = {Path(tensor["raw"]).stem for sample in own for tensor in sample["outputs"]}
    outputs = (folder / recorded.OUTPUTS).glob("*")
    names = [f"{recorded.OUTPUTS}/{p.name}" for p in outputs if p.stem in stems]
    names.append(f"{recorded.OUTPUTS}/{recorded.DEVICE_FILE}")
    candidate = parts_of(folder / manifest["candidate"]["file"]) if manifest["candidate"] else []
    return [recorded.FILE_NAME, *candidate, *names]


def parts_of(model: Path) -> list[str]:
    """Its files with its external data, by their paths from the folder that it is in.

    Data that a path or a link puts outside that folder is left out.
    """
    own = [str(file.relative_to(model.parent)) for file in files_of(model)]
    named, inside = dict.fromkeys(_weights_files(model)), model.parent.resolve()
    return own + [name for name in named if (model.parent / name).resolve().is_relative_to(inside)]


def size_of(model: Path) -> int:
    paths = (model.parent / name for name in parts_of(model))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _weights_files(file: Path) -> list[str]:
    """An ONNX file's external data, by their paths from its folder."""
    if file.suffix.lower() == ".onnx":
        with contextlib.suppress(ImportError, DecodeError):
            import onnx

            return list(_locations(onnx.load(file, "protobuf", load_external_data=False)))
    return []


def _locations(message: Any) -> Iterator[str]:
    """Tensors can be anywhere: among initialisers, in attributes, in branches and in functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _locations(inner)
