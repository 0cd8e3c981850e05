import pytest
from dialects import decibels
from graphs import feeds, floats, graph, kernels, ops, optimized, runs_on_integers

import requant
from requant.analysis.support import KernelSupport
from requant.costs import CpuCosts


def recurrent(op, gates, direction="forward", steps="T"):
    count = 1 + (direction == "bidirectional")
    return graph(
        f"""(float[{steps},2,16] x) => (float[{steps},{count},2,8] y, float[{count},2,8] last) {{
            [memory] y, last = {op}<hidden_size=8, direction="{direction}">(x, w, r, b) }}""",
        w=floats(count, 8 * gates, 16, spread=0.2), r=floats(count, 8 * gates, 8, spread=0.2, seed=1),
        b=floats(count, 16 * gates, spread=0.2),
    )  # fmt: skip


@pytest.mark.parametrize("target", ["ort-cpu", "ort-x86"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_an_lstm_with_integer_weights_rounds_at_run_time_when_allowed(direction, target):
    model = recurrent("LSTM", 4, direction)
    result, report = optimized(model, target=target, allow=["weights", "calibrate"])
    assert kernels(result) == {"DynamicQuantizeLSTM": 1} and decibels(model, result, optimized=True) > 30
    assert [(layer.node, layer.integer) for layer in report.layers] == [("memory", True)]
    assert [layer.integer for layer in requant.inspect(result, target).layers] == [True]


@pytest.mark.parametrize(
    ("op", "gates", "allow", "cause"),
    [("LSTM", 4, [], "float-weights"), ("LSTM", 4, ["weights"], "no-input-grid"), ("GRU", 3, ["all"], "no-kernel")],
)
def test_a_recurrent_layer_in_float_is_counted_and_explained(op, gates, allow, cause):
    _, report = optimized(model := recurrent(op, gates), allow=allow)
    assert [(layer.node, layer.op, layer.cause) for layer in report.layers] == [("memory", op, cause)]
    assert any(finding.code == cause and finding.node == "memory" for finding in report.findings)
    assert [layer.cause for layer in requant.inspect(model).layers] == ["float-weights"]


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_the_integer_format_unrolls_a_fixed_number_of_steps(op, gates):
    model = recurrent(op, gates, "bidirectional", steps=3)
    result, report = optimized(model, format="integer", samples=feeds(model, 16))
    assert op not in ops(result) and len(report.layers) > 2 and all(layer.integer for layer in report.layers)
    assert runs_on_integers(result) and decibels(model, result, optimized=True) > 20


@pytest.mark.parametrize(("fewest", "unrolled"), [(100, True), (150_000, False)])
def test_a_gru_is_unrolled_for_speed_only_if_it_is_large(fewest, unrolled, monkeypatch):
    monkeypatch.setattr(KernelSupport, "costs", CpuCosts(weights_to_unroll=fewest))
    model = recurrent("GRU", 3, steps=2)
    result, report = optimized(model, allow=["all"], samples=feeds(model, 16))
    assert ("GRU" not in ops(result)) == all(layer.integer for layer in report.layers) == unrolled
    assert decibels(model, result, optimized=True) > 25
