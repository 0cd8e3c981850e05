import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error

import requant
from requant.cli import main
from requant.graph import save


def model(seed=0):
    return graph(
        "(float[2,300] x) => (float[2,300] y) { a = Pair(x, g)   w = Weight(c, gw)   y = MatMul(a, w) }",
        g=grid(0.03, 128), c=codes(300, 300, seed=seed), gw=grid(0.001, 0, np.int8),
    )  # fmt: skip


def write_external(path, seed=0, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model(seed), path, save_as_external_data=True, location=location)
    return path


def assert_holds(path, seed=0):
    onnx.checker.check_model(path)
    assert largest_error(model(seed), onnx.load(path)) < 1e-4


def compiled(folder, seed):
    return requant.optimize(write_external(folder / f"in{seed}/model.onnx", seed), "generic", verify=False)


def files_in(folder):
    return sorted(file.name for file in folder.iterdir() if not file.is_dir())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_external_data_follows_the_model_to_another_folder(tmp_path):
    requant.optimize(write_external(tmp_path / "in/model.onnx")).save(tmp_path / "out.onnx")
    (tmp_path / "in/weights.bin").unlink()
    assert_holds(tmp_path / "out.onnx")
    assert files_in(tmp_path) == ["out.onnx", "out.onnx_data"]


def test_saving_again_replaces_the_model_with_its_data(tmp_path):
    (tmp_path / "latest.onnx").symlink_to("out.onnx")
    for seed in (0, 1, 1, 0):
        compiled(tmp_path, seed).save(tmp_path / "out.onnx")
        shutil.rmtree(tmp_path / f"in{seed}")
        assert_holds(tmp_path / "out.onnx", seed)
        assert files_in(tmp_path) == ["latest.onnx", "out.onnx", "out.onnx_data"]


@pytest.mark.parametrize("name", ["kept.onnx", "out.onnx.bak"])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_a_model_that_was_kept_keeps_its_weights(tmp_path, keep, name):
    compiled(tmp_path, 0).save(out := tmp_path / "out.onnx")
    keep(out, tmp_path / name)
    compiled(tmp_path, 1).save(out)
    keep(out, tmp_path / "second.onnx")
    compiled(tmp_path, 2).save(out)
    for seed, path in enumerate([tmp_path / name, tmp_path / "second.onnx", out]):
        assert_holds(path, seed)


def test_a_strangers_file_under_the_usual_name_survives(tmp_path, capsys):
    (stranger := tmp_path / "out.onnx_data").write_text("notes")
    source = write_external(tmp_path / "in/model.onnx")
    assert main(["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--no-verify"]) == 0
    assert stranger.read_text() == "notes" and "Hugging" in capsys.readouterr().out
    assert_holds(tmp_path / "out.onnx")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_under_the_usual_name_is_not_written_through(tmp_path, link):
    result = compiled(tmp_path, 0)
    link(tmp_path / "in0/weights.bin", tmp_path / "out.onnx_data")
    result.save(tmp_path / "out.onnx")
    (tmp_path / "out.onnx_data").unlink()
    assert_holds(tmp_path / "in0/model.onnx")
    assert_holds(tmp_path / "out.onnx")


def test_data_in_numbered_parts_keeps_their_number(tmp_path):
    source = graph(
        """(float[2,64] x) => (float[2,64] y) {
            a = Pair(x, g)   v = Weight(c, gw)   w = Weight(d, gw)   b = MatMul(a, v)   y = MatMul(b, w) }""",
        g=grid(0.03, 128), c=codes(64, 64), d=codes(64, 64, seed=1), gw=grid(0.001, 0, np.int8),
    )  # fmt: skip
    large = [tensor for tensor in source.graph.initializer if len(tensor.raw_data) > 1024]
    for tensor, name in zip(large, ["m.onnx_data", "m.onnx_data_1"], strict=True):
        onnx.external_data_helper.set_external_data(tensor, name)
    (tmp_path / "in").mkdir()
    onnx.save(source, path := tmp_path / "in/m.onnx")
    for options in ({}, {"outputs": ["y"]}, {"target": "generic"}):
        requant.optimize(path, **options).save(tmp_path / "m.onnx")
        assert files_in(tmp_path) == ["m.onnx", "m.onnx_data", "m.onnx_data_1"]
        assert largest_error(onnx.load(path), onnx.load(tmp_path / "m.onnx")) < 1e-4


@pytest.mark.parametrize("location", ["weights.bin", "model.onnx_data"])
def test_the_output_may_be_the_input_whose_weights_stay(tmp_path, location):
    path = write_external(tmp_path / "model.onnx", location=location)
    weights = (tmp_path / location).read_bytes()
    for _ in range(2):
        requant.optimize(path).save(path)
        assert_holds(path)
        assert (tmp_path / location).read_bytes() == weights


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_is_not_replaced_under_another_name(tmp_path, link):
    onnx.save(model(), real := tmp_path / "real.onnx")
    link(real, tmp_path / "link.onnx")
    with pytest.raises(requant.InputError, match="is the original"):
        requant.optimize(tmp_path / "link.onnx", verify=False).save(real)
    assert onnx.load(real) == model()


def test_another_format_never_replaces_the_input(tmp_path):
    pytest.importorskip("ai_edge_litert")
    onnx.save(model(), path := tmp_path / "model.bin")
    result = requant.optimize(path, format="tflite", verify=False)
    with pytest.raises(requant.InputError, match="is the original"):
        result.save(path)
    with pytest.raises(requant.InputError, match=r"named as a \.onnx file"):
        result.save(tmp_path / "out.onnx")
    assert main(["optimize", str(path), "-o", str(path), "--format", "tflite"]) == 2
    assert onnx.load(path) == model() and files_in(tmp_path) == ["model.bin"]


def test_a_result_is_not_saved_from_weights_that_have_changed(tmp_path):
    compiled(tmp_path, 0).save(out := tmp_path / "out.onnx")
    second = requant.optimize(out, "generic", verify=False)
    compiled(tmp_path, 1).save(out)
    with pytest.raises(requant.InputError, match="has changed"):
        second.save(tmp_path / "second.onnx")


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "INLINE_LIMIT", 1000)
    requant.optimize(model()).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 2000
    assert_holds(tmp_path / "out.onnx")


def test_files_that_are_links_as_in_the_hugging_face_cache(tmp_path):
    blobs, snapshot = write_external(tmp_path / "blobs/model.onnx").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "aa11"), ("weights.bin", "bb22")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    requant.optimize(snapshot / "model.onnx").save(tmp_path / "out.onnx")
    assert_holds(tmp_path / "out.onnx")


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    path = write_external(tmp_path / "in/model.onnx")
    (tmp_path / "in/weights.bin").symlink_to((tmp_path / "in/weights.bin").rename(tmp_path / "elsewhere"))
    with pytest.raises(requant.InputError, match="leaves the model's folder"):
        requant.optimize(path)


@pytest.fixture
def earlier_output(tmp_path):
    (tmp_path / "out").mkdir()
    requant.optimize(write_external(tmp_path / "old/model.onnx", seed=1)).save(path := tmp_path / "out/out.onnx")
    return path


@pytest.mark.parametrize("failing_write", [1, 2])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_output(earlier_output, tmp_path, monkeypatch, error, failing_write):
    before, result = contents(earlier_output.parent), requant.optimize(write_external(tmp_path / "new/model.onnx"))
    writes = iter(range(1, 9))

    def fsync(descriptor):
        if next(writes) == failing_write:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises((requant.InputError, KeyboardInterrupt)):
        result.save(earlier_output)
    assert before == contents(earlier_output.parent)
    assert_holds(earlier_output, seed=1)


@pytest.mark.parametrize(("renames", "seed"), [(0, 1), (1, 1), (2, 0), (3, 0)])
def test_a_kill_before_any_rename_leaves_a_whole_model(earlier_output, tmp_path, renames, seed):
    script = f"""if True:
        import os, sys, requant
        result, replace, turns = requant.optimize(sys.argv[1], verify=False), os.replace, iter(range(9))
        os.replace = lambda *paths: os._exit(9) if next(turns) == {renames} else replace(*paths)
        result.save(sys.argv[2])"""
    command = [sys.executable, "-c", script, write_external(tmp_path / "new/model.onnx"), earlier_output]
    assert subprocess.run(command, check=False).returncode == 9
    assert_holds(earlier_output, seed)


def test_data_that_windows_will_not_replace_gets_another_name(earlier_output, tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if str(target).endswith("_data"):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    compiled(tmp_path, 0).save(earlier_output)
    assert_holds(earlier_output, seed=0)


@pytest.mark.parametrize("name", ["", "absent/out.onnx"])
def test_an_output_that_cannot_be_written(name, tmp_path):
    with pytest.raises(requant.InputError, match="cannot write"):
        requant.optimize(model(), verify=False).save(tmp_path / name)


def test_no_other_file_that_was_read_is_overwritten(tmp_path):
    path = write_external(tmp_path / "model.onnx")
    (folder := tmp_path / "samples").mkdir()
    np.savez(folder / "0.npz", x=np.ones((2, 300), np.float32))
    (tmp_path / "link").hardlink_to(tmp_path / "weights.bin")
    result = requant.optimize(path, samples=folder)
    for victim in (tmp_path / "weights.bin", tmp_path / "link", folder / "0.npz"):
        before = victim.read_bytes()
        with pytest.raises(requant.InputError, match="overwrite"):
            result.save(victim)
        assert main(["optimize", str(path), "-o", str(victim), "--samples", str(folder)]) == 2
        assert victim.read_bytes() == before


def test_saves_that_race_end_as_one_whole_model(tmp_path):
    results = [requant.optimize(write_external(tmp_path / f"{seed}/m.onnx", seed), verify=False) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            list(pool.map(lambda result: result.save(tmp_path / "out.onnx"), results))
            onnx.checker.check_model(tmp_path / "out.onnx")
            assert files_in(tmp_path) == ["out.onnx", "out.onnx_data"]
