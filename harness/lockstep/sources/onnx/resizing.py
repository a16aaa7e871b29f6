"""The kernel of `Resize` and `Upsample`.

Scales are float32, and runtimes work out sizes and nearest pixels in float32 too. The evaluator's
float64 would make 6 values of 10 at a scale of 0.7, and they make 7.
"""

from typing import Any

import numpy as np
from onnx import helper

from lockstep.arrays import Array
from lockstep.sources.onnx.evaluator import by_evaluator
from lockstep.sources.onnx.nodes import Facts

_HALF = np.float32(0.5)

_POSITIONS: dict[str, Any] = {
    "asymmetric": lambda at, scale, size: at / scale,
    "half_pixel": lambda at, scale, size: (at + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda at, scale, size: ((at + _HALF) / scale - _HALF) * (at.size > 1),
    "tf_half_pixel_for_nn": lambda at, scale, size: (at + _HALF) / scale,
    "align_corners": lambda at, scale, size: at * (size - 1) / max(at.size - 1, 1),
}
"""For each new pixel, its position among the old ones."""

_NEAREST: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: np.floor(x + _HALF),
}


def resize(facts: Facts, x: Array, *given: Any) -> Any:
    own, is_old = facts.attrs, facts.version < 11
    if is_old:
        given = None, given[0] if given else np.array(own["scales"])
        own = {"mode": own["mode"], "coordinate_transformation_mode": "asymmetric"}
    roi, scales, sizes = (v if v is not None and v.size else None for v in (*given, None, None)[:3])
    axes = own.get("axes", range(x.ndim))
    before = np.array([x.shape[axis] for axis in axes], np.float32)
    position = _POSITIONS.get(own["coordinate_transformation_mode"])
    if scales is None:
        factors, after = np.asarray(sizes, np.float32) / before, sizes
    else:
        after = np.floor(before * (factors := scales.astype(np.float32)))
        least = np.nextafter(np.float64(after) / np.maximum(before, 1), np.inf)
        scales = np.where(np.float64(scales) * before < after, least, scales)
    is_stretched = own.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if own["mode"] == "nearest" and position and is_stretched:
        for axis, factor, count in zip(axes, factors, after, strict=True):  # type: ignore[arg-type]
            rounding = own.get("nearest_mode", "ceil" if factor < 1 else "floor")
            found = position(np.arange(count, dtype=np.float32), factor, x.shape[axis])
            if (factor, count) != (1, x.shape[axis]):
                x = x.take(_NEAREST[rounding](found).astype(int), axis, mode="clip")
        return x
    inputs = {"x": x, "roi": roi, "scales": scales, "sizes": sizes}
    names = [name * (value is not None) for name, value in inputs.items()]
    node = helper.make_node("Resize", names, ["y"], **own)
    return by_evaluator(Facts(node, {"": 19}))(facts, *inputs.values())
