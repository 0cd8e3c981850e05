"""Small stand-ins for the files that the manual's examples name."""

import functools
import wave

import attention
import detectors
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, floats, graph, grid
from repositories import write_tokenizer
from transformer_cases import encoder

from requant.demo import demo_network

IMAGES = np.random.default_rng(0).normal(size=(4, 1, 3, 64, 64)).astype(np.float32)


@functools.cache
def _classifier():
    return demo_network(IMAGES[0])


def _save_classifier(path):
    ir.save(_classifier(), path)


def _save_detector(path):
    """Its last two joins are named, for the example that cuts it."""
    model = ir.from_proto(onnx.ModelProto.FromString(detectors.detector().SerializeToString()))
    joins = [node for node in model.graph if node.op_type == "Concat" and node.attributes.get_int("axis") == 2]
    for node, name in zip(joins, ("raw_boxes", "raw_scores"), strict=True):
        node.outputs[0].name = name
    ir.save(model, path)


def _save_photos(folder):
    image = pytest.importorskip("PIL.Image")
    folder.mkdir()
    for number, (array,) in enumerate(detectors.images()["image"]):
        image.fromarray(np.uint8(array.clip(0, 1).transpose(1, 2, 0) * 255)).save(folder / f"{number}.png")


def _save_recordings(folder):
    folder.mkdir()
    IMAGES[0].tofile(folder / "a.raw")


def _save_repository(folder):
    (folder / "onnx").mkdir(parents=True)
    onnx.save(encoder(words=5000), folder / "onnx/model_quantized.onnx")
    write_tokenizer(folder)


def _save_steps(folder):
    folder.mkdir()
    for name, feed in {"prompt": attention.step(0, 8), "step": attention.step(8)}.items():
        np.savez(folder / f"{name}.npz", **{key: array[None] for key, array in feed.items()})


def _save_voice_detector(path):
    text = """(float[1,8] x, int64 sr) => (float[1,4] y) {
        a = Pair(x, g)   w = Weight(k, h)   p = MatMul(a, w)   q = Pair(p, g)   wide = Equal(sr, rate)
        y = If<then_branch = one () => (float[1,4] r) { r = Relu(q) },
               else_branch = other () => (float[1,4] n) { n = Neg(q) }>(wide) }"""
    onnx.save(graph(text, g=grid(0.05, 0, np.int8), k=codes(8, 4), h=grid(0.005, 0, np.int8), rate=16000), path)


def _save_streaming_detector(path):
    """It has the inputs and outputs of Silero's, and a state that follows how loud the frames are."""
    text = """(float[batch,576] input, float[2,batch,128] state, int64 sr)
        => (float[batch,1] output, float[2,batch,128] stateN) {
        a = Pair(input, g)   w = Weight(k, h)   p = MatMul(a, w)   level = Abs(p)   old = Mul(state, keep)
        stateN = Add(old, level)   last = Gather(stateN, one)   v = Weight(m, h)   score = Gemm(last, v, bias)
        output = Sigmoid(score) }"""
    constants = {"k": codes(576, 128), "m": codes(128, 1, low=0), "bias": [-0.7], "keep": 0.5, "one": 1}
    onnx.save(graph(text, g=grid(0.004, 0, np.int8), h=grid(0.002, 0, np.int8), **constants), path)


def _save_speech(path):
    loudness = np.repeat([30, 3000, 30, 2000], 4096)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((floats(loudness.size) * loudness).astype("<i2").tobytes())


WRITERS = {
    "model.onnx": _save_classifier,
    "mobilenetv2.onnx": _save_classifier,
    "samples.npz": lambda path: np.savez(path, image=IMAGES),
    "detector.onnx": _save_detector,
    "photos": _save_photos,
    "labels.csv": lambda path: path.write_text("".join(f"{number}.png,{number}\n" for number in range(8))),
    "recordings": _save_recordings,
    "all-MiniLM-L6-v2": _save_repository,
    "sentences.txt": lambda path: path.write_text("the cat sat\nthe dog\n"),
    "decoder.onnx": lambda path: onnx.save(attention.attention(), path),
    "steps": _save_steps,
    "vad.onnx": _save_voice_detector,
    "silero_vad.onnx": _save_streaming_detector,
    "speech.wav": _save_speech,
}
"""By the name of a file or folder, the function that writes it to a path."""
