"""Accuracy against measured time for the published ResNet-56, in eager PyTorch and in ONNX Runtime. Run it alone.

Both tools get the same 150 distilled steps. It draws accuracy-latency.png.
"""

import argparse
import statistics
import time

import cifar
import onnxruntime
import torch
from matplotlib import pyplot
from published_resnets import train

import prunekit as pk
from prunekit.reporting.plots.style import BLUE, ORANGE

STEPS, BATCH, TURNS = 150, 32, 61
RUNTIMES = {"torch": "eager PyTorch", "onnxruntime": "ONNX Runtime"}
OUR_TIMES, PEER_WIDTHS = (0.7, 0.5, 0.35), (0.5, 0.25, 0.125)  # the peer's widths are then all round


def runner(model, x, runtime):
    if runtime == "torch":
        return lambda: model(x)
    program = torch.onnx.export(model, (x.contiguous(),), dynamo=True, input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # two sessions share the cores
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    inputs = {"x": x.contiguous().numpy()}
    return lambda: session.run(None, inputs)


def time_share(run, run_dense):
    def seconds(action):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    with torch.no_grad():
        return statistics.median(seconds(run) / seconds(run_dense) for _ in range(TURNS))


def measure(checkpoints, data):
    """The dense accuracy, and the points (time, accuracy) by runtime and tool."""
    dense, x = cifar.published(checkpoints, 56), cifar.prepared(data.train.batch(torch.arange(BATCH))[0])
    references = {runtime: runner(dense, x, runtime) for runtime in RUNTIMES}
    points = {runtime: {"prunekit": [], "torch-pruning": []} for runtime in RUNTIMES}

    def add(tool, keep, runtimes):
        torch.manual_seed(0)
        model = cifar.published(checkpoints, 56)
        start = time.perf_counter()
        train(model, data.train, 0, keep, tool, STEPS, example_size=BATCH, distill=True, blocks=True)
        print(f"{tool}, {keep}: {time.perf_counter() - start:.0f} s", flush=True)
        right, macs = cifar.accuracy(model, data.held_out), pk.count(model, x).macs / pk.count(dense, x).macs
        for runtime in runtimes:
            share = time_share(runner(model, x, runtime), references[runtime])
            points[runtime][tool].append((share, right))
            print(f"{runtime}, {tool}, {keep}: {right:.2f}% at {share:.2f} of the time, {macs:.2f} MACs", flush=True)

    for width in PEER_WIDTHS:
        add("torch-pruning", width, RUNTIMES)
    for runtime in RUNTIMES:
        for share in OUR_TIMES:
            add("prunekit", pk.Latency(share, runtime=runtime), [runtime])
    return cifar.accuracy(dense, data.held_out), points


def draw(dense, points):
    figure, panes = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharex=True, sharey=True)
    for ax, (runtime, tools) in zip(panes, points.items(), strict=True):
        ax.plot(1, dense, "k*", markersize=10, label="dense")
        for (tool, found), colour, marker in zip(tools.items(), (BLUE, ORANGE), "o^", strict=True):
            ax.plot(*zip(*found, strict=True), color=colour, marker=marker, label=tool)
        ax.set(title=RUNTIMES[runtime], xlabel="time / dense")
        ax.grid(alpha=0.3)
    panes[0].set_ylabel("CIFAR-10 test accuracy, %")
    panes[0].legend(frameon=False, loc="lower right")
    figure.savefig("accuracy-latency.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", help="the folder with resnet56-*.th")
    parser.add_argument("--data", help="CIFAR-10 as lossless class folders (by default it is downloaded)")
    given = parser.parse_args()
    draw(*measure(given.checkpoints, cifar.load(given.data)))
