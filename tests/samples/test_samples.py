import numpy as np
import pytest
from graphs import finding_codes, floats, graph, grid, optimized

import requant
from requant.frontend.load import load
from requant.samples.samples import Samples

ONE_INPUT = load(graph("(float[1,3,n] x) => (float[1,3,n] y) { y = Relu(x) }"))
TWO_INPUTS = load(graph("(float[n,3] x, int64[n] ids) => (float[n,3] y) { y = Gather(x, ids) }"))
DATA = floats(4, 3, 5)


def _folder(path):
    path.mkdir()
    for number, sample in enumerate(DATA):
        np.savez(path / f"{number}.npz", x=sample[None])
    (path / "notes.txt").write_text("ignored")


WRITERS = {
    "batch axis.npz": lambda path: np.savez(path, x=DATA),
    "extra axis.npz": lambda path: np.savez(path, x=DATA[:, None], labels=np.arange(4)),
    "compressed.npz": lambda path: np.savez_compressed(path, x=DATA),
    "unnamed.npz": lambda path: np.savez(path, DATA),
    "float64.npz": lambda path: np.savez(path, x=DATA.astype(np.float64)),
    "big endian.npz": lambda path: np.savez(path, x=DATA.astype(">f4")),
    "column major.npz": lambda path: np.savez(path, x=np.asfortranarray(DATA)),
    "single.npy": lambda path: np.save(path, DATA),
    "folder": _folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_reads_the_same(name, tmp_path):
    WRITERS[name](tmp_path / name)
    samples = Samples(tmp_path / name, ONE_INPUT)
    for _ in range(2):
        read = np.concatenate([feed["x"] for feed in samples])
        assert len(samples) == 4 and read.dtype == np.float32 and np.array_equal(read, DATA)


def test_integers_are_widened():
    feed, _ = Samples({"x": floats(2, 3), "ids": np.int32([0, 0])}, TWO_INPUTS)
    assert feed["ids"].dtype == np.int64 and feed["x"].shape == (1, 3)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"image": floats(2, 3), "ids": [0, 0]}, "no array for the input `x`"),
        ({"x": floats(2, 4), "ids": [0, 0]}, r"shape \[2, 4\]"),
        ({"x": floats(2, 3), "ids": [0]}, "different numbers of samples"),
        ({"x": floats(2, 3), "ids": [0, 0.5]}, "cannot hold"),
        ({"x": [["a"] * 3] * 2, "ids": [0, 0]}, "but the input is float32"),
        ({"x": [[0, 0, 0]] * 8 + [[0, np.nan, 0]], "ids": [0] * 9}, "NaN"),
        ({"x": np.array([{}, {}]), "ids": [0, 0]}, "pickled"),
        ({"x": floats(0, 3), "ids": []}, "no samples"),
    ],
)
def test_bad_samples_are_refused_at_once(arrays, cause, tmp_path):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(requant.InputError, match=cause):
        Samples(tmp_path / "samples.npz", TWO_INPUTS)


@pytest.mark.parametrize("name", ["compressed.npz", "single.npy"])
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(whole), size=400):
        path.write_bytes(whole[:place] + (rng.bytes(1) + whole[place + 1 :] if place % 4 else b""))
        try:
            assert all(feed["x"].shape[:2] == (1, 3) for feed in Samples(path, ONE_INPUT))
        except requant.InputError:
            refused += 1
    assert refused


class _Reader:
    """As ONNX Runtime's CalibrationDataReader is after a quantizer has read it."""

    feeds = iter(())

    def get_next(self):
        return next(self.feeds, None)

    def rewind(self):
        self.feeds = ({"x": row} for row in RAGGED)


RAGGED = [floats(1, 3, length, seed=length) for length in (2, 5, 4)]
IN_PYTHON = {
    "list of feeds": lambda: [{"x": row} for row in RAGGED],
    "generator": lambda: ({"x": row.tolist(), "label": 3} for row in RAGGED),
    "bare arrays": lambda: iter(RAGGED),
    "no batch axis": lambda: [{"x": row[None]} for row in RAGGED],
    "mapping of lists": lambda: {"x": RAGGED},
    "reader": _Reader,
}


@pytest.mark.parametrize("form", IN_PYTHON)
def test_feeds_of_differing_shapes_can_be_read_many_times(form):
    samples = Samples(IN_PYTHON[form](), ONE_INPUT)
    for _ in range(2):
        assert all(np.array_equal(feed["x"], row) for feed, row in zip(samples, RAGGED, strict=True))


def test_a_generator_may_reuse_its_array_and_a_feed_keeps_its_batch():
    def feeds(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer, "ids": [0, 1]}

    assert [feed["x"].sum() for feed in Samples(feeds(floats(2, 3)), TWO_INPUTS)] == [0, 6, 12]


@pytest.mark.parametrize(
    ("source", "cause"),
    [(iter(()), "no samples"), (5, "holds no samples"), ([{"x": [[1], [1, 2]]}], "no array"), ([{"y": 1}], "`x`")],
)
def test_bad_iterables_are_refused(source, cause):
    with pytest.raises(requant.InputError, match=cause):
        Samples(source, ONE_INPUT)


def test_subsets_keep_their_places():
    samples = Samples({"x": DATA}, ONE_INPUT)
    assert np.array_equal(np.concatenate([feed["x"] for feed in samples.only([3, 1])]), DATA[1::2])
    assert list(samples.at_most(2).positions) == [0, 2] and len(samples.at_most(9)) == 4


def test_samples_far_outside_the_grid_draw_a_warning():
    model = graph("(float[1,3,n] x) => (float[1,3,n] y) { y = Pair(x, g) }", g=grid(0.02, 128))
    for factor, codes in ((1, set()), (255, {"samples-off-grid"})):
        for report in (
            requant.inspect(model, samples={"x": DATA * factor}),
            optimized(model, samples=[DATA[:1] * factor])[1],
        ):
            assert finding_codes(report) & {"samples-off-grid"} == codes
