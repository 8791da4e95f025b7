"""A published MobileNetV2, dense and pruned to 75% of its int8 time, in float32 and in int8 under ONNX Runtime.

python benchmarks/int8.py FOLDER    # as for imagenet.py; run it alone

The even classes calibrate the pruning and the quantiser, and the odd classes test.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from imagenet import BATCH, load

import prunekit as pk
from prunekit.planning.targets.stopwatch import take_turns
from prunekit.runtime.exporting import onnx_program, quantise

SERVED = 4  # images in a batch


def sessions(model, images, path):
    onnx_program(model, (images[:SERVED],), input_names=["x"]).save(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    small = quantise(path, ({"x": x.numpy()} for x in images[:128].split(SERVED)))
    return [(onnxruntime.InferenceSession(file, options), file.stat().st_size) for file in (path, small)]


def seconds(session, x):
    start = time.perf_counter()
    session.run(None, {"x": x.numpy()})
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="mobilenetv2_100.ra_in1k")
    given = parser.parse_args()
    dense, x, y = load(given.model, given.folder)
    model, start = copy.deepcopy(dense), time.perf_counter()
    pk.prune_once(model, x[:SERVED], x[::2].split(BATCH), keep=pk.Latency(0.75, runtime="onnxruntime-int8"))
    taken, share = time.perf_counter() - start, pk.count(model, x[:1]).macs / pk.count(dense, x[:1]).macs
    print(f"{share:.0%} of the MACs, in {taken:.0f} s")
    with tempfile.TemporaryDirectory() as folder:
        found = [
            each for n, own in enumerate((dense, model)) for each in sessions(own, x[::2], Path(folder, f"{n}.onnx"))
        ]
    times, doubt = take_turns([partial(seconds, session, x[:SERVED]) for session, _ in found], 100, 0, 5)
    for name, (session, size), taken in zip(
        ("dense", "dense, int8", "pruned", "pruned, int8"), found, times, strict=True
    ):
        logits = torch.cat([torch.tensor(session.run(None, {"x": part.numpy()})[0]) for part in x[1::2].split(SERVED)])
        accuracy = (logits.argmax(1) == y[1::2]).float().mean()
        print(f"{name}: {accuracy:.1%}, {1000 * taken:.1f} ms, {size / 1e6:.1f} MB", doubt or "")
