import numpy as np
import pytest
from graphs import graph, grid
from PIL import Image

import requant
from requant.frontend.load import load
from requant.samples.samples import Samples
from requant.samples.sources import open_source

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, -1)


def read(folder, preprocess="raw", port="float[1,3,6,8]"):
    if "=" in preprocess:
        (folder.parent / "how.toml").write_bytes(preprocess.encode())
        preprocess = folder.parent / "how.toml"
    return Samples(open_source(folder, preprocess), load(graph(f"({port} x) => ({port} y) {{ y = Identity(x) }}")))


def first(*arguments, **keywords):
    return next(iter(read(*arguments, **keywords)))["x"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    Image.fromarray(PIXELS).save(folder / "a.png")
    return folder


def _turned(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


SAVED = {
    "rgba": (lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path), PIXELS),
    "grey": (lambda path: Image.fromarray(GREY[..., 0]).save(path), GREY),
    "16 bits": (lambda path: Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save(path), GREY),
    "palette": (lambda path: Image.fromarray(GREY[..., 0]).convert("P").save(path, transparency=0), GREY),
    "exif": (_turned, PIXELS),
}


@pytest.mark.parametrize("kind", SAVED)
def test_every_kind_of_image_gives_its_pixels(kind, folder):
    save, pixels = SAVED[kind]
    save(folder / "a.png")
    assert np.array_equal(first(folder)[0], pixels.transpose(2, 0, 1))


def test_layout_type_and_size_come_from_the_model(folder):
    assert np.array_equal(first(folder, port="uint8[n,6,8,3]")[0], PIXELS)
    assert first(folder, port="float[1,3,h,w]").shape == (1, 3, 6, 8)
    assert first(folder, port="float[1,1,4,4]").shape == (1, 1, 4, 4)
    assert first(folder, "size = [2, 5]", "float[3,h,w]").shape == (3, 2, 5)


def test_imagenet_normalizes_and_crops_the_middle(folder):
    wanted = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.allclose(first(folder, "imagenet", "float[1,6,8,3]")[0], wanted, atol=1e-6)
    wide = np.random.default_rng(1).integers(0, 256, (16, 24, 3), np.uint8)
    Image.fromarray(wide).save(folder / "a.png")
    cropped = first(folder, "imagenet", "float[1,14,14,3]")[0] * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]
    assert np.allclose(cropped * 255, wide[1:15, 5:19], atol=0.01)


def test_a_file_as_windows_saves_it(folder):
    text = '\ufeffdivisor = 1\r\nmean = [1, 2, 3]\r\nchannels = "bgr"\r\nresize = "letterbox"\r\npad = 9\r\n'
    array = first(folder, text, "float[1,8,8,3]")[0] + [1, 2, 3]
    assert np.array_equal(array[1:7], PIXELS[..., ::-1]) and (array[[0, 7]] == 9).all()


def test_strays_are_noted_and_a_last_batch_is_filled(folder):
    (folder / "more").mkdir()
    for name in ("b.JPG", "more/c.jpeg"):
        Image.fromarray(PIXELS).save(folder / name, "JPEG")
    for name in ("notes.txt", "._a.png"):
        (folder / name).write_text("no image")
    samples = read(folder, port="float[2,3,6,8]")
    assert [feed["x"].shape[0] for feed in samples] == [2, 2] and len(samples.files_of(1)) == 1
    assert [(each.code, each.notes) for each in samples.findings()] == [("skipped-files", ("`notes.txt`",))]


@pytest.mark.parametrize(("preprocess", "warns"), [("raw", False), ("unit", True)])
def test_images_that_use_little_of_the_grid_draw_a_warning(folder, preprocess, warns):
    model = graph("(float[1,3,6,8] x) => (float[1,3,6,8] y) { y = Pair(x, g) }", g=grid(1.0))
    report = requant.inspect(model, samples=folder, preprocess=preprocess, profile=False)
    assert any(finding.code == "samples-off-grid" for finding in report.findings) == warns


@pytest.mark.parametrize(
    ("preprocess", "port", "cause"),
    [
        ("imagnet", "float[1,3,6,8]", "did you mean `imagenet`"),
        ("means = 1", "float[1,3,6,8]", "unknown field `means`"),
        ("std = 0", "float[1,3,6,8]", "cannot be zero"),
        ("size = 5", "float[1,3,6,8]", "leave `size` out"),
        ("imagenet", "float[1,1,6,8]", "has 3 values"),
        ("unit", "uint8[1,3,6,8]", "--preprocess raw"),
        ("unit", "float[1,48]", "no image"),
        ("unit", "float[n,c,h,w]", "holds the channels"),
    ],
)
def test_what_does_not_fit_is_named(folder, preprocess, port, cause):
    with pytest.raises(requant.InputError, match=cause):
        read(folder, preprocess, port)


def test_a_damaged_image_and_a_missing_flag_are_named(folder):
    with pytest.raises(requant.InputError, match="--preprocess imagenet"):
        open_source(folder)
    (folder / "b.png").write_bytes((folder / "a.png").read_bytes()[:80])
    with pytest.raises(requant.InputError, match=r"b\.png"):
        read(folder)
