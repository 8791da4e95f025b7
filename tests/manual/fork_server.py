"""Runs scripts, each in a fork of this process, which has already made the slow imports that they share.

Each line of input is a JSON list of a script, its working directory, its environment and a file for all that it prints.
Each line of output is that script's exit code.
"""

import json
import multiprocessing
import os
import runpy
import sys

import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401  (the first optimizer would import it)
import torchvision  # noqa: F401

import prunekit  # noqa: F401


def run(script, folder, environment, log):
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv, sys.path[0] = [script], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for line in sys.stdin:
        process = context.Process(target=run, args=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
