"""A small detector in the style of YOLOv10: SiLU, split blocks, pruned channels, two scales, and a TopK head.

ONNX Runtime's quantizer gives it its grids, as it does the public ones.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from graphs import floats, graph
from onnxruntime import quantization

SIDE, CLASSES, BINS, BEST = 32, 5, 4, 10
_STRIDES = (4, 8)
_ANCHORS = sum((SIDE // stride) ** 2 for stride in _STRIDES)


def images(count=8, seed=1):
    return {"image": floats(count, 1, 3, SIDE, SIDE, spread=0.25, seed=seed) + 0.5}


class _Text:
    def __init__(self):
        self.lines, self.constants = [], {}

    def op(self, op, *inputs, outputs=1):
        names = [f"t{len(self.lines)}_{index}" for index in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(map(self.name, inputs))})")
        return names[0] if outputs == 1 else names

    def name(self, value):
        if isinstance(value, str):
            return value
        self.constants[name := f"k{len(self.constants)}"] = np.asarray(value)
        return name

    def conv(self, x, inputs, outputs, size=1, stride=1, silu=True, shift=0.0):
        seed = len(self.lines)
        weight = floats(outputs, inputs, size, size, spread=1.6 / size / inputs**0.5, seed=seed)
        bias = floats(outputs, spread=0.2, seed=seed) + np.float32(shift)
        if silu:  # weight decay has all but removed these channels
            weight[3::7], bias[3::7] = weight[3::7] * 1e-9, -3e-7
        y = self.op(f"Conv<strides=[{stride},{stride}], pads={[size // 2] * 4}>", x, weight, bias)
        return self.op("Mul", y, self.op("Sigmoid", y)) if silu else y

    def block(self, x, inputs, width):
        kept, worked = self.op("Split<axis=1>", self.conv(x, inputs, width), [width // 2] * 2, outputs=2)
        deeper = self.op("Add", worked, self.conv(worked, width // 2, width // 2, 3))
        return self.conv(self.op("Concat<axis=1>", kept, worked, deeper), width * 3 // 2, width)


def _body(t):
    fine = t.block(t.conv(t.conv("image", 3, 8, 3, 2), 8, 16, 3, 2), 16, 16)
    coarse = t.conv(fine, 16, 16, 3, 2)
    pooled = t.op("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>", coarse)
    coarse = t.conv(t.op("Concat<axis=1>", coarse, pooled), 32, 16)
    resize = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    fine = t.block(t.op("Concat<axis=1>", t.op(resize, coarse, '""', np.float32([1, 1, 2, 2])), fine), 32, 16)
    return [
        t.op(
            "Concat<axis=2>",
            *(t.op("Reshape", t.conv(x, 16, n, silu=False, shift=shift), [1, n, -1]) for x in (fine, coarse)),
        )
        for n, shift in ((4 * BINS, 0), (CLASSES, -1))
    ]


def _head(t, sides, logits):
    shares = t.op("Softmax<axis=1>", t.op("Transpose<perm=[0,2,1,3]>", t.op("Reshape", sides, [1, 4, BINS, -1])))
    reach = t.op("Reshape", t.op("Conv", shares, np.arange(BINS, dtype=np.float32).reshape(1, -1, 1, 1)), [1, 4, -1])
    cells = [np.indices((SIDE // stride,) * 2, np.float32).reshape(2, -1) + 0.5 for stride in _STRIDES]
    strides = np.concatenate([np.full(each.shape[1], s, np.float32) for s, each in zip(_STRIDES, cells, strict=True)])
    before, behind = t.op("Split<axis=1>", reach, [2, 2], outputs=2)
    centers = np.concatenate(cells, 1)[None]
    corners = t.op("Concat<axis=1>", t.op("Sub", centers, before), t.op("Add", centers, behind))
    boxes, scores = (
        t.op("Transpose<perm=[0,2,1]>", x) for x in (t.op("Mul", corners, strides), t.op("Sigmoid", logits))
    )
    best, places = t.op("TopK", t.op("ReduceMax<axes=[2], keepdims=0>", scores), [BEST], outputs=2)
    columns = t.op("Unsqueeze", places, [2])
    return t.op("GatherElements<axis=1>", boxes, t.op("Tile", columns, [1, 1, 4])), best


@functools.cache
def detector(head=True):
    """Without its head, it gives the raw sides and logits of every anchor."""
    t = _Text()
    first, second = _head(t, *_body(t)) if head else _body(t)
    shapes = (f"1,{BEST},4", f"1,{BEST}") if head else (f"1,{4 * BINS},{_ANCHORS}", f"1,{CLASSES},{_ANCHORS}")
    ports = f"(float[1,3,{SIDE},{SIDE}] image) => (float[{shapes[0]}] {first}, float[{shapes[1]}] {second})"
    model, feeds = graph(f"{ports} {{ {' '.join(t.lines)} }}", opset=17, **t.constants), iter(images(seed=0)["image"])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(({"image": image} for image in feeds), None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "float.onnx"))
        quantization.quantize_static(Path(folder, "float.onnx"), Path(folder, "qdq.onnx"), Reader(), per_channel=True)
        return onnx.load(Path(folder, "qdq.onnx"))
