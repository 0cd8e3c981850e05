"""Print the tables of docs/measurements.md. The first run downloads about 260 MB of public weights."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

# Third-party telemetry stays off. OpenVINO's switch is CI=true.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def native_tables(folder, seconds):
    import native

    races, costs = native.measure(folder, seconds)
    print("Time over that of the native library\n")
    print_table(native.RACE_COLUMNS, races)
    print("The library over the default result in ONNX Runtime; its size over that of its weights\n")
    print_table(native.COST_COLUMNS, costs)


def output_tables(folder, seconds):
    import networks
    import output_speed

    speeds, scores = [], []
    for network in (networks.classifier("resnet18"), networks.minilm()):
        print(f"The task of {network.name}: {network.task}.", flush=True)
        more_speeds, more_scores = output_speed.measure(network, folder, seconds)
        speeds, scores = speeds + more_speeds, scores + more_scores
    print("\nTime against the float model (dB against the reference)\n")
    print_table(["Model", "Input", "Threads", *output_speed.COLUMNS], speeds)
    print_table(["Task score", "float", "as it is", "requant"], scores)


def compiler_table(folder, models):
    # From a small process of its own: a child's peak memory starts at its parent's.
    command = [sys.executable, Path(__file__).with_name("compiler_cost.py"), folder, *models]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    print_table(["The compiler", "Measured"], [line.split("\t") for line in lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="models to time the compiler on (default: MiniLM)")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/requant-benchmarks")
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each row")
    parser.add_argument("--only", choices=["native", "output", "compiler"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.only in (None, "native"):
        native_tables(arguments.folder, arguments.seconds)
    if arguments.only in (None, "output"):
        output_tables(arguments.folder, arguments.seconds)
    if arguments.only in (None, "compiler"):
        default = arguments.folder.glob("minilm.int8 everywhere.onnx")
        compiler_table(arguments.folder, arguments.models or list(default))
