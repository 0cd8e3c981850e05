import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, graph, grid
from networks import network, renamed, scaled
from rich.cells import cell_len

import requant
from requant.cli import main
from requant.demo import demo_network
from requant.record import RegionCheck, Verification

HOSTILE = "\x1b]0;owned\x07\x1b[2J\n\r\x9b\u202e[bold]"
PROGRAM = [sys.executable, "-c", "import sys; from requant.cli import main; sys.exit(main())"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.onnx and wrong.onnx. It gives the status and both streams."""
    monkeypatch.chdir(tmp_path)
    onnx.save(network(dtype=np.int8), "model.onnx")
    onnx.save(scaled(network(dtype=np.int8), "g_second_s", 1.1), "wrong.onnx")

    def run(line, *more):
        status = main([*line.split(), *more])
        return status, *capsys.readouterr()

    return run


def words(text):
    return " ".join(text.split())


def test_inspect_groups_findings_and_json_lists_every_node(run):
    status, out, _ = run("inspect model.onnx")
    assert status == 0 and out.count("warning[int8-activations]") == 1 and "1 more like it" in out
    assert "1 of 3 run on integers" in out and "would put 3 of 3" in out and "time by kernel" in out
    record = json.loads(run("inspect model.onnx --json")[1])
    assert {f["node"] for f in record["findings"] if f["code"] == "int8-activations"} == {"first", "second"}
    assert [node["name"] for node in record["before"]["nodes"]] == ["first", "relu", "second", "add", "third"]


def test_optimize_says_what_changed_and_what_allow_would_add(run):
    text = "(float[1,4,6,6] x) => (float[1,4,6,6] y) { a = Pair(x, g)\nw = Weight(k, g)\n[c] y = Conv(a, w) }"
    onnx.save(graph(text, g=grid(0.1, 0, np.int8), k=codes(4, 4, 1, 1)), "open.onnx")
    status, out, _ = run("optimize open.onnx -o out.onnx --report out.json")
    assert status == 0 and "warning[no-output-grid]: Conv `c` stays in float\n  note: " in out
    assert "--allow calibrate` would add 1 lossy rewrite" in out and "verification passed" in out
    assert run("show out.json")[1] == out


def test_the_page_of_optimize_has_both_sides_even_when_the_source_is_replaced(run):
    size = Path("model.onnx").stat().st_size
    assert run("optimize model.onnx -o model.onnx --report out.html")[0] == 0
    record = json.loads(Path("out.html").read_text().split('id="record">')[1].split("</script>")[0])
    assert [record[side]["integer_layers"] for side in ("before", "after")] == [1, 3]
    assert [record[side]["file_bytes"] for side in ("before", "after")] == [size, Path("model.onnx").stat().st_size]
    assert record["ranges"] and record["after"]["seconds"]


@pytest.mark.parametrize("name", ["out.json", "out.html"])
def test_a_failed_verification_writes_the_report_and_no_model(run, monkeypatch, name):
    failed = Verification("failed", regions=[RegionCheck("t", "n", "Conv", False, 3.0)], failure="Conv `n` is wrong")
    monkeypatch.setattr("requant.verification.baseline.Baseline.verify", lambda *arguments: failed)
    status, _, err = run(f"optimize model.onnx -o out.onnx --report {name}")
    assert status == 1 and "Conv `n` is wrong" in err
    assert "is wrong" in Path(name).read_text() and not Path("out.onnx").exists()


@pytest.mark.parametrize(
    "paths",
    [
        *("-o o --report r.txt", "-o o --report no/r.json", "-o no/o", "-o .", "-o r.json --report r.json"),
        *("-o o.onnx --format tflite", "-o o.TFLITE --format qdq", "-o o.tflite --format circle", "-o o.ort"),
        *("-o s.npz --samples s.npz", "-o t.json --scales ./t.json", "-o t.toml --target t.toml"),
    ],
)
def test_bad_destinations_are_caught_before_the_work(run, monkeypatch, paths):
    monkeypatch.setattr("requant.pipeline.optimize", lambda *a, **k: pytest.fail("the work began"))
    status, out, err = run(f"optimize model.onnx {paths}")
    assert (status, out) == (2, "") and "help:" in err


@pytest.mark.parametrize(
    ("flags", "format"),
    [
        *[("-o o.onnx", "qdq"), ("-o o", "qdq"), ("-o o.TFLite", "tflite"), ("-o o.circle", "circle")],
        *[("-o o.json", "relax"), ("-o o.onnx --format float16", "float16"), ("-o o.bin --format tflite", "tflite")],
    ],
)
def test_the_suffix_chooses_the_format(run, monkeypatch, flags, format):
    def refuse(model, target, format, *others, **options):
        raise requant.InputError(f"asked for {format}.")

    monkeypatch.setattr("requant.pipeline.optimize", refuse)
    assert f"asked for {format}." in run(f"optimize model.onnx {flags}")[2]


def test_an_output_named_tflite_holds_tflite(run):
    pytest.importorskip("ai_edge_litert")
    assert run("optimize model.onnx -o out.tflite")[0] == 0
    assert Path("out.tflite").read_bytes()[4:8] == b"TFL3"


@pytest.mark.parametrize(("flags", "timed"), [("", False), ("--samples s.npz", True)])
def test_a_loop_is_timed_only_on_samples(run, flags, timed):
    text = """(float[1,4] x) => (float[1,4] y) {
        y = Loop(trips, "", x) <body = step (int64 i, bool c, float[1,4] a) => (bool d, float[1,4] b) {
            d = Identity(c)   b = Sin(a) }> }"""
    onnx.save(graph(text, trips=np.int64(3)), "loop.onnx")
    np.savez("s.npz", x=np.ones((2, 4), np.float32))
    assert run(f"optimize loop.onnx -o out.onnx --report r.json {flags}")[0] == 0
    assert bool(requant.load_report("r.json").after.seconds) == timed


def test_a_full_disk_is_not_bad_input(run, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    status, _, err = run("optimize model.onnx -o out.onnx --no-verify")
    assert status == 1 and "No space left" in words(err)
    assert {file.name for file in Path().iterdir()} == {"model.onnx", "wrong.onnx"}


def test_the_report_of_a_race_cannot_replace_a_result(run):
    Path("raced").mkdir()
    status, _, err = run("race model.onnx -o raced --report raced/model.tvm.json")
    assert status == 2 and "would overwrite" in words(err)


def test_a_custom_op_is_verified_around_and_cannot_be_timed(run):
    model = graph("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].domain = "mine"
    model.opset_import.add(domain="mine", version=1)
    onnx.save(model, "odd.onnx")
    status, out, _ = run("verify odd.onnx odd.onnx")
    assert status == 0 and "cannot run Neg" in words(out)
    status, out, err = run("bench odd.onnx")
    assert (status, out) == (2, "") and "requant inspect" in words(err).split("help: ")[1]


@pytest.mark.parametrize("line", ["verify odd.onnx odd.onnx", "bench odd.onnx"])
def test_a_model_that_is_too_large_for_generated_inputs_asks_for_samples(run, line):
    onnx.save(graph("(float[65536,65536] x) => (float[65536,65536] y) { y = Neg(x) }"), "odd.onnx")
    status, out, err = run(line)
    assert (status, out) == (2, "") and "--samples" in words(err).split("help: ")[1]


def test_verify_exit_status(run):
    assert run("verify model.onnx model.onnx")[0] == 0
    assert run("verify model.onnx --runtime onnxruntime")[0] in (0, 1)  # 1 where the kernels saturate
    status, out, _ = run("verify model.onnx wrong.onnx")
    assert status == 1 and "error: Conv `second` is wrong" in out
    status, out, _ = run("verify model.onnx wrong.onnx --json")
    assert status == 1 and json.loads(out)["verification"]["status"] == "failed"


def test_bench(run):
    status, out, _ = run("bench model.onnx wrong.onnx --seconds 0 --threads 2 --json")
    first, second = json.loads(out)["timings"]
    assert status == 0 and first["ratio"] == 1 and first["runs"] == second["runs"] == 5 and first["threads"] == 2
    assert second["quartiles"][0] <= second["seconds"] <= second["quartiles"][1] and second["load_seconds"] > 0
    assert second["file_bytes"] == Path("wrong.onnx").stat().st_size
    assert "median  spread  ratio" in run("bench model.onnx --seconds 0 --report b.html")[1]


def test_bench_feeds_each_model_its_own_inputs(run):
    onnx.save(graph("(float[N,3] z) => (float[N,3] y) { y = Neg(z) }"), "other.onnx")
    timings = json.loads(run("bench model.onnx other.onnx --seconds 0 --input-shape z=5,3 --json")[1])["timings"]
    assert [timing["input_shapes"] for timing in timings] == [{"x": [1, 8, 12, 12]}, {"z": [5, 3]}]


CHAIN = """(float[2,8] x) => (float[8,2] y, float[2,8] z) {
    a = Pair(x, g)
    [turn] t = Transpose(a)
    [pick] r = Relu(t)
    [curve] c = Tanh(r)
    [move] m = Transpose(c)
    [after] z = Exp(m)
    [grow] e = Exp(a)
    [back] b = Transpose(e)
    y = Pair(b, h) }"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a", "quantized uint8, scale 0.1, zero point 128 (-12.8 to 12.7) path stated by the model"),
        ("a_q", "quantized uint8, scale 0.1, zero point 128"),
        ("t", "path forward through Transpose `turn` stated by the model"),
        ("e", "scale 0.5, zero point 0 (0 to 127.5) path backward through Transpose `back` stated"),
        ("m", "`curve`: Tanh computes new values after `after`: Exp needs the unrounded values"),
        ("curve", "Tanh `curve` runs in float"),
        ("cu...e", "output `c`"),
    ],
)
def test_explain_a_tensor_or_a_node(run, name, expected):
    onnx.save(graph(CHAIN, g=grid(0.1, 128), h=grid(0.5)), "chain.onnx")
    status, out, _ = run(f"explain chain.onnx {name}")
    assert status == 0 and expected in words(out)


def test_explain_takes_every_name_in_a_model(run):
    body = network().graph
    for name in ["x", "first", "relu", "bias", "k_first", "ga_s", *(node.output[0] for node in body.node)]:
        status, out, _ = run(f"explain model.onnx {name}")
        assert status == 0 and f"`{name}`" in out


def test_explain_a_finding(run):
    assert "255 * 127" in run("explain saturation")[1]
    assert "no-output-grid" in run("explain")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect missing.onnx", "cannot read missing.onnx"),
        ("inspect junk.onnx", "not an ONNX model"),
        ("inspect model.onnx --target ort-cpo", "did you mean `ort-cpu`"),
        ("inspect model.onnx --samples junk.onnx", "junk.onnx"),
        ("inspect model.onnx --input-shape x=a", "NAME=1,3,224,224"),
        ("inspect", "MODEL"),
        ("inspct model.onnx", "inspect"),
        ("explain saturaton", "did you mean `saturation`"),
        ("explain model.onnx", "which tensor or node"),
        ("explain missing.onnx", "which tensor or node"),
        ("explain model.onnx secnd", "did you mean `second`"),
        ("verify model.onnx", "a second model"),
        ("verify model.onnx junk.onnx", "not an ONNX model"),
        ("verify model.onnx --runtime nothing", "unknown runtime"),
        ("bench", "no model"),
        ("bench model.onnx --threads 0", "--threads"),
        ("bench model.onnx --input-shape q=1", "unknown input `q`"),
        ("show junk.onnx", "not a requant report"),
        ("show missing.json", "cannot read"),
    ],
)
def test_bad_input_names_its_cause(run, line, cause):
    Path("junk.onnx").write_text("not a model")
    status, out, err = run(line)
    assert (status, out) == (2, "") and err.startswith("error: ") and cause in words(err)


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (MemoryError(), 1), (KeyError("x"), 1)])
def test_no_traceback_unless_asked_for(run, monkeypatch, error, status):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("requant.inspection.examine.inspect", fail)
    result = run("inspect model.onnx")
    assert result[0] == status and result[2].startswith("error: ")
    if status == 1:
        with pytest.raises(type(error)):
            run("inspect model.onnx --traceback")


@pytest.mark.parametrize("suffix", [HOSTILE, "/very long" * 30, "層" * 50], ids=["controls", "long", "wide"])
def test_output_is_plain_and_fits_80_columns(run, suffix):
    for file in ("model.onnx", "wrong.onnx"):
        model = renamed(onnx.load(file), lambda name: name + suffix)
        model.producer_name = HOSTILE
        onnx.save(model, file)
    lines = ["inspect model.onnx", "optimize model.onnx -o o.onnx", "verify model.onnx wrong.onnx"]
    lines += ["bench model.onnx --seconds 0", "explain model.onnx second...", "explain", "optimize --help"]
    for line in lines:
        _, out, err = run(line)
        assert out and not err
        assert all(row.isprintable() and cell_len(row) <= 80 for row in out.split("\n")), line
    assert run("inspect model.onnx --json")[1].isascii()
    assert run("explain model.onnx ...")[2].replace("\n", "").isprintable()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_only_on_a_terminal_without_no_color(no_color, coloured):
    ours, theirs = os.openpty()
    environment = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*PROGRAM, "explain", "saturation"], stdout=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16)
    for end in (ours, theirs):
        os.close(end)
    assert b"saturation" in shown and (b"\x1b[" in shown) == coloured


def test_long_work_shows_its_steps_on_stderr(run, monkeypatch):
    monkeypatch.setattr("requant.cli.terminal._QUIET_SECONDS", -1)
    monkeypatch.setattr("requant.cli.terminal._PAUSE_SECONDS", -1)
    _, out, err = run("inspect model.onnx --json")
    assert "profiling" in err and json.loads(out)


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "explain"], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help_does_not_import_onnx():
    check = "assert not {'onnx', 'onnx_ir', 'numpy'} & set(sys.modules)"
    calls = "[main(a.split()) for a in ('--help', 'optimize --help', 'explain tuned', 'completion bash')]"
    code = f"import sys; from requant.cli import main; {calls}; {check}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--input-shape" in done.stdout and "complete -F" in done.stdout


def test_a_plain_compilation_imports_no_other_back_end_and_no_recovery(run):
    call = "main('optimize model.onnx -o out.onnx --no-verify --target ort-x86-vnni'.split())"
    code = f"import sys; from requant.cli import main; assert {call} == 0; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = {name.removeprefix("requant.") for name in done.stdout.split()}
    beyond_records = {name.split(".")[1] for name in modules if name.startswith("backends.") and name.count(".") > 1}
    assert beyond_records == {"onnxruntime"}
    assert modules.isdisjoint(["program", "accuracy.metrics", "recovery.fallback", "verification.gate"])


def test_an_existing_output_is_held_against_the_weights_before_any_work(run, monkeypatch):
    onnx.save(network(dtype=np.int8), "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.setattr("requant.pipeline.optimize", lambda *a, **k: pytest.fail("the work began"))
    status, _, errors = run("optimize split.onnx -o weights")
    assert status == 2 and "would overwrite" in errors


def test_version(run):
    assert run("--version")[1].strip() == requant.__version__


@pytest.mark.parametrize("command", ["optimize", "inspect", "verify", "bench", "explain", "show"])
def test_the_manual_has_every_flag(run, command):
    manual = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    flags = re.findall(r"^\W+(--[a-z0-9-]+)", run(f"{command} --help")[1], re.MULTILINE)
    assert flags and [flag for flag in flags if f"`{flag}" not in manual] == []


def test_the_summary_leads_with_the_verdict_and_names_rewrites_on_request(run):
    status, plain, _ = run("optimize model.onnx -o out.onnx --report out.json")
    starts = [line.split()[0] for line in plain.splitlines() if line[:1].isalpha()]
    assert (
        status == 0 and starts[1:6] == ["verification", "layers", "speed", "size", "rewrites"] and starts[-1] == "next"
    )
    assert "activation-type" not in plain
    assert "activation-type" in run("optimize model.onnx -o out.onnx --rewrites")[1]
    assert "activation-type" in run("show out.json --rewrites")[1]


def test_the_advice_of_inspect_is_a_whole_command_for_its_target(run):
    ir.save(demo_network(np.ones((1, 3, 64, 64), np.float32)), "gpu.onnx")
    told = words(run("inspect gpu.onnx --target rknn")[1])
    advice = re.search("`requant (optimize [^`]*)` puts it", told)[1]
    status, text, _ = run(advice.replace("MODEL", "gpu.onnx"))
    assert status == 0 and "for rknn" in text
    assert "would put 7 of 8 layers" in told and "7 of 8 run on integers" in text


def test_advice_under_exact_says_to_leave_it_out(run):
    ir.save(demo_network(np.ones((1, 3, 64, 64), np.float32)), "gpu.onnx")
    text = words(run("optimize gpu.onnx -o out.onnx --exact --no-verify")[1])
    assert "help: without `--exact`, `--samples FILE --allow calibrate`" in text
    assert "`--samples FILE --allow calibrate` in place of `--exact` would add" in text
