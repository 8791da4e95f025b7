"""DistributedDataParallel and FSDP2, on two gloo processes on loopback."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed_cases import CASES
from support import Residual, assert_same, images, prune_and_check, torchrun
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import prunekit as pk


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    torchrun(Path(__file__).with_name("distributed_cases.py"), folder)
    return folder


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_two_processes(verdicts, case):
    if case == "compiled_ddp" and torch.__version__ < "2.10":
        pytest.skip("scoring compiled code is refused there")
    for rank in range(2):
        verdict = (verdicts / f"{case}.{rank}").read_text()
        assert verdict == "ok", verdict


def test_a_torch_without_the_private_calls_is_refused(monkeypatch, tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(Residual())
        monkeypatch.delattr(DistributedDataParallel, "_remove_autograd_hooks")
        with pytest.raises(pk.PruneError, match="_remove_autograd_hooks"):
            pk.Pruner(model, None, images())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["FullyShardedDataParallel", "DeepSpeedEngine"])
def test_other_wrappers_are_refused(name):
    # FSDP1 needs an accelerator and DeepSpeed a compiler; both are known by their class's name.
    with pytest.raises(pk.PruneError, match=f"{name}.*fully_shard"):
        pk.Pruner(type(name, (nn.Sequential,), {})(Residual()), None, images())


def test_sync_batch_norm_shrinks_like_batch_norm():
    _, model = prune_and_check(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Residual()), images())
    assert_same(torch.tensor([model.stem[1].num_features, len(model.stem[1].running_var)]), torch.tensor([4, 4]))
