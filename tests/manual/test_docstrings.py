"""Each public callable describes its arguments, and its example runs."""

import doctest
import inspect
import re

import matplotlib
import pytest
import released
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import nn

import prunekit as pk

matplotlib.use("Agg")
# Special methods, and those that a trainer calls, are described by their class.
PUBLIC = {
    value: path
    for path, value in released.public_names()
    if callable(value) and not re.search(r"\.__\w+__$|Callback\.|Error$|Warning$", path.partition(":")[2])
}


def build():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4, 10))


@pytest.mark.parametrize("value", PUBLIC, ids=PUBLIC.get)
def test_a_docstring_is_whole_and_its_example_runs(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, signature = inspect.getdoc(value), inspect.signature(value)
    arguments = re.search(r"^(?:Args|Attributes):\n(.*?)(?:\n\n|\Z)", text, re.S | re.M)
    described = re.findall(r"^    \**(\w+): ", arguments[1], re.M) if arguments else []
    assert described == [name for name in signature.parameters if name != "self"]
    assert "Returns:" in text or inspect.isclass(value) or signature.return_annotation is None

    model, loader = build(), [(torch.randn(16, 3, 4, 4), torch.randint(10, (16,))) for _ in range(6)]
    (x, y), optimizer = loader[0], torch.optim.SGD(model.parameters(), 0.01)
    names = {"pk": pk, "torch": torch, "nn": nn, "F": F, "build": build, "model": model, "optimizer": optimizer}
    names |= {"loader": loader, "x": x, "y": y, "pruner": pk.Pruner(model, optimizer, x)}
    example = doctest.DocTestParser().get_doctest(text, names, PUBLIC[value], None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    pyplot.close("all")
    assert attempted and not failed
