import dataclasses
from importlib import resources
from pathlib import Path

import pytest

from requant.backends.registry import RUNTIMES, find_runtime, load_backend
from requant.support.errors import InputError
from requant.targets import built_in_targets
from requant.targets.file import KEYS

CHIP = """format_version = 1
extends = "qnn"  # größer
description = "Our NPU"
activation_types = ["int8"]
accumulator_bits = 24

[fixed_grids]
Softmax = { int8 = [0.00390625, -128] }
Tanh = {}
"""


def load(folder, text, encoding="utf-8", name="chip.toml"):
    (folder / name).write_bytes(text.encode(encoding))
    return load_backend(folder / name).target


def test_a_file_changes_only_what_it_names(tmp_path):
    chip, base = load(tmp_path, CHIP), load_backend("qnn").target
    assert (chip.name, chip.activation_types, chip.accumulator_bits) == ("chip.toml", ("int8",), 24)
    assert (chip.same_grid_ops, chip.implies) == (base.same_grid_ops, base.implies)
    assert set(chip.fixed_grids) == {"Sigmoid", "Softmax"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    assert load(tmp_path, CHIP.replace("\n", "\r\n"), encoding) == load(tmp_path, CHIP)


def test_a_file_extends_its_neighbour_from_any_folder(tmp_path):
    load(tmp_path, CHIP, name="base.toml")
    assert load(tmp_path, 'extends = "base.toml"\nbias = "float"').accumulator_bits == 24
    with pytest.raises(InputError, match="leads back"):
        load(tmp_path, 'extends = "chip.toml"', name="base.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('activation_type = ["int8"]', ["`activation_type`", "did you mean `activation_types`"]),
        ('activation_types = ["int7"]', ["`activation_types`", "int7", "uint16"]),
        ('activation_types = "int8"', ["`activation_types`", "list"]),
        ("weight_types = []", ["`weight_types`", "one or more"]),
        ('bias = "int64"', ["`bias`", "int32, float"]),
        ('static_shapes = "true"', ["`static_shapes`", "true or false"]),
        ("accumulator_bits = true", ["`accumulator_bits`", "16 to 64"]),
        ('implies = ["everything"]', ["`implies`", "calibrate"]),
        ('runtime = "npu"', ["`runtime`", "openvino"]),
        ('same_grid_ops = ["concat"]', ["`same_grid_ops`", "did you mean `Concat`"]),
        ('extends = "qnm"', ["`extends`", "did you mean `qnn`"]),
        ('extends = "absent.toml"', ["cannot read", "absent.toml"]),
        ("fixed_grids.Softmax.uint8 = [0.1, 256]", ["`fixed_grids.Softmax.uint8`", "0 to 255"]),
        ("fixed_grids.Softmax.uint8 = [nan, 0]", ["`fixed_grids.Softmax.uint8`", "positive scale"]),
        ('[fixed_grids]\nbias = "float"', ["`bias`", "above"]),
        ('same_grid_ops = ["Tanh"]\nfixed_grids.Tanh.int8 = [0.1, 0]', ["`Tanh`", "both"]),
        ('weight_types = ["uint8"]\nweight_zero_points = "zero"', ["signed type"]),
        ("symmetric_activations = true\nfixed_grids.Softmax.int8 = [0.1, -128]", ["symmetric"]),
        ("format_version = 2\nnew_key = 1", ["`format_version`", "upgrade"]),
        ("bias = float", ["not valid TOML", "line 1"]),
        ("", ["no settings"]),
    ],
)
def test_a_mistake_is_named_with_what_is_allowed(tmp_path, text, words):
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    assert all(word in str(caught.value) for word in [*words, ".toml"])


@pytest.mark.parametrize("name", sorted(set(built_in_targets()) - {"ort-cpu"}))
def test_each_built_in_target_is_a_valid_file(tmp_path, name):
    text = (resources.files("requant.targets") / f"{name}.toml").read_text(encoding="utf-8")
    assert dataclasses.replace(load(tmp_path, text), name=name) == load_backend(name).target


def test_every_runtime_that_a_file_may_name_exists():
    assert all(callable(find_runtime(name).load) for name in RUNTIMES)


def test_the_manual_lists_every_key():
    page = (Path(__file__).parents[2] / "docs" / "targets.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"| `{key}` |" not in page] == []
