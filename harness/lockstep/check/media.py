"""Reads images and sound as the input of a function."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec
from lockstep.errors import UsageError, first_line, unknown
from lockstep.settings.options import read_ends, read_sizes

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
SOUNDS = (".wav", ".flac")
RESIZINGS = "stretch", "crop", "pad"

MAX_SIDE = 1 << 14
MAX_SOUND_VALUES = 1 << 28

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITES = 1, 255, 65535, 2**31 - 1, 2**32 - 1
_SAMPLE_FORMAT = 339
"""The TIFF tag that tells unsigned integers (1) from signed ones and floats."""
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ImageOptions:
    size: tuple[int, int] | None = None
    resize: str = RESIZINGS[0]
    scale: tuple[float, float] | str | None = None

    @classmethod
    def of_flags(cls, size: Any, resize: str | None, scale: Any) -> ImageOptions:
        sides = read_sizes(str(size)) or ()
        is_valid = len(sides) in (1, 2) and all(0 < side <= MAX_SIDE for side in sides)
        if size is not None and not is_valid:
            raise UsageError(
                f"--image_size={size} is no size. Write the height and the width, each at most "
                f"{MAX_SIDE}, like --image_size=224,224."
            )
        if resize not in (None, *RESIZINGS):
            raise UsageError(f"--image_resize: {unknown('value', str(resize), RESIZINGS)}")
        pair = None if size is None else (sides[0], sides[-1])
        return cls(pair, resize or RESIZINGS[0], None if scale is None else _parse_scale(scale))


def _parse_scale(scale: Any) -> tuple[float, float] | str:
    if (text := str(scale).strip("()[] ").lower()) == "imagenet":
        return text
    if not (ends := read_ends(text)) or ends[0] == ends[1]:
        raise UsageError(
            f"--image_scale={scale} is no scale. Give the values of black and of white, like "
            "--image_scale=-1,1, or give imagenet."
        )
    return ends


class ImageReader:
    """`stated` is the range that a quantised candidate has for this input, if any."""

    def __init__(
        self, spec: Spec, options: ImageOptions, stated: tuple[float, float] | None
    ) -> None:
        self._spec, self._resize = spec, options.resize
        shape = (None, None, None, 3) if spec.shape is None else spec.shape
        if len(shape) not in (2, 3, 4) and spec.dtype != "string":
            raise UsageError(f"{spec.name} is {spec.type}, which cannot hold an image.")
        # The letters stand for the batch, the height, the width, the channels, and all in one row.
        last_is_channels = not shape or shape[-1] in _MODES
        self._axes = {
            4: "nchw" if not last_is_channels and shape[1:2] in ((1,), (3,)) else "nhwc",
            3: "hwc" if last_is_channels else "chw" if shape[:1] == (3,) else "nhw",
            2: "n*" if shape[:1] in ((1,), (None,)) and shape[-1] else "hw",
        }.get(len(shape), "")
        self._sizes = sizes = dict(zip(self._axes, shape, strict=False))
        self._channels = sizes.get("c", 1) or 3
        self._size: Any = options.size or (sizes.get("h"), sizes.get("w"))
        if row := sizes.get("*"):
            pixels = math.prod(options.size) if options.size else 0
            self._channels = 3 if row == 3 * (pixels or math.isqrt(row // 3) ** 2) else 1
            self._size = options.size or (math.isqrt(row // self._channels),) * 2
        if self._channels not in _MODES:
            raise UsageError(f"{spec.name} is {spec.type}. An image has 1, 3 or 4 channels.")
        usual = {"int8": (-128, 127)}.get(spec.dtype, (0, 255) if "int" in spec.dtype else (0, 1))
        self._scale = options.scale or ("float" in spec.dtype and stated) or usual
        if self._scale == "imagenet" and (self._channels != 3 or "float" not in spec.dtype):
            raise UsageError(f"--image_scale=imagenet is for RGB floats, not for {spec.type}.")

    def __str__(self) -> str:
        if self._spec.dtype == "string":
            return "each file's bytes"
        how = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}[self._resize]
        size = (
            f"{how} to {self._size[0]}x{self._size[1]}" if all(self._size) else "at their own size"
        )
        scale: Any = self._scale
        if scale == "imagenet":
            return f"{size}, normalised as for ImageNet"
        return f"{size}, from {scale[0]:g} to {scale[1]:g} (see --image_scale)"

    def read(self, path: Path) -> Array:
        if self._spec.dtype == "string":
            return np.array(path.read_bytes(), object)
        pixels = self._pixels(path)
        if isinstance(self._scale, str):
            pixels = (pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        else:
            pixels = self._scale[0] + pixels * ((self._scale[1] - self._scale[0]) / 255)
        pixels = np.round(pixels) if "int" in self._spec.dtype else pixels
        if "*" in self._axes:
            pixels = pixels.reshape(-1)
        elif self._axes.endswith("chw"):
            pixels = pixels.transpose(2, 0, 1)
        elif "c" not in self._axes:
            pixels = pixels[..., 0]
        # A fixed batch is filled with the one image.
        return np.stack([pixels] * (self._sizes["n"] or 1)) if "n" in self._axes else pixels

    def _pixels(self, path: Path) -> Array:
        """From 0 to 255, by height, width and channel."""
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            # Given a path, Pillow 13 maps a TIFF into memory, and scrambles a turned one.
            with (
                warnings.catch_warnings(action="ignore"),
                path.open("rb") as file,
                Image.open(file) as opened,
            ):
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                    image = Image.fromarray(_in_8_bits(np.asarray(image), opened))
                image = image.convert(_MODES[self._channels])
        except Image.DecompressionBombError as error:
            raise UsageError(f"{path} is too large. {error} Save it smaller.") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            cause = first_line(error).rstrip(".")
            if isinstance(error, UnidentifiedImageError):
                cause = "it is damaged, or of a kind that Pillow does not read"
            raise UsageError(
                f"Cannot read the image {path}: {cause}. Replace or remove it."
            ) from None
        size = self._size[1] or image.width, self._size[0] or image.height
        fit: Any = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}
        image = fit[self._resize](image, size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image, np.float64))


def _in_8_bits(pixels: Array, opened: Any) -> Array:
    """A float or 32-bit TIFF does not say which value is white, so its brightest pixel decides."""
    black, white = 0.0, 65535.0
    if opened.format == "TIFF" and opened.mode in ("I", "F"):
        is_unsigned = opened.tag_v2.get(_SAMPLE_FORMAT, (1,))[0] == 1
        pixels = (pixels.view(np.uint32) if is_unsigned else pixels).astype(np.float64)
        if not np.isfinite(pixels).all():
            raise ValueError("it has pixels that are NaN or infinite")
        black, top = min(pixels.min(), 0), pixels.max()
        usual = (own for own in _WHITES if own / 16 < top <= own and not black)
        white = next(usual, top if top > black else black + 1)
    return np.round((pixels - black) * (255 / (white - black))).astype(np.uint8)


class SoundReader:
    """Nothing is resampled, as a model's file does not say which rate it was trained on."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._first = spec, ("", 0)
        self._shape = shape = (None, None) if spec.shape is None else spec.shape
        long = [axis for axis, size in enumerate(shape) if size is None or size > 2]
        if spec.dtype != "string" and not (long and long[:-1] in ([], [0])):
            raise UsageError(
                f"{spec.name} is {spec.type}, which is no waveform. If it takes features of the "
                "sound, compute them in --inputs=file.py:function."
            )
        self._time = long[-1] if long else 0

    def __str__(self) -> str:
        if self._spec.dtype == "string":
            return "each file's bytes"
        length = self._shape[self._time]
        return f"at {self._first[1]} Hz" + f", cut or padded to {length} values" * bool(length)

    def read(self, path: Path) -> Array:
        if self._spec.dtype == "string":
            return np.array(path.read_bytes(), object)
        length, shape = self._shape[self._time], [size or 1 for size in self._shape]
        sound, rate = _read_sound(path, length)
        sound = np.pad(sound, [(0, (length or len(sound)) - len(sound)), (0, 0)])
        self._first = first = self._first if self._first[1] else (str(path), rate)
        if rate != first[1]:
            raise UsageError(
                f"{path} has {rate} samples a second, and {first[0]} has {first[1]}. "
                "Convert every file to the rate that the model was trained on."
            )
        sound = np.round(sound * 32768).clip(-32768, 32767) if "int" in self._spec.dtype else sound
        # The channels are on the axis after the time, or else on the one before it.
        channels = len(shape) - 1 if self._time < len(shape) - 1 else self._time - 1
        is_stereo = channels >= 0 and shape[channels] == sound.shape[1] == 2
        sound = sound if is_stereo else sound.mean(1, keepdims=True)
        sound = np.round(sound) if "int" in self._spec.dtype else sound
        own = [1] * len(shape)
        own[channels] = sound.shape[1]
        shape[self._time] = own[self._time] = len(sound)
        return np.broadcast_to((sound.T if channels < self._time else sound).reshape(own), shape)


def _read_sound(path: Path, most: int | None) -> tuple[Array, int]:
    """The first frames, by time and channel, and their rate. The header's length is not used, as
    a FLAC file that was written to a pipe has none."""
    import soundfile

    class Stream(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile 0.14 seeks after each read, which fails at the end of such a file."""
            return False

    blocks, count = [], 0
    try:
        with Stream(path) as file:
            limit = MAX_SOUND_VALUES // file.channels
            while (left := (most or limit + 1) - count) > 0:
                blocks.append(file.read(min(left, 1 << 16), always_2d=True))
                if not len(blocks[-1]):
                    break
                count += len(blocks[-1])
            if not 0 < count <= limit:
                raise UsageError(f"{path} must hold from 1 to {MAX_SOUND_VALUES:,} values.")
            return np.concatenate(blocks), file.samplerate
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise UsageError(f"Cannot read the sound {path}: {cause}. Replace or remove it.") from None
