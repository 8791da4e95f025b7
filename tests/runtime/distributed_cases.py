"""Run under torchrun with two processes. Each case is compared with one process on the whole batch."""

import copy
import json
import sys
import time
import traceback
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import Wired, assert_same, batch, conv, images, leave_together
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import prunekit as pk

OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2}


def wiring(m, x):
    x = m.a(x).tanh()
    return m.head((x + m.c(m.b(x).tanh())).mean((2, 3)))


def build():
    torch.manual_seed(0)
    return Wired(wiring, a=conv(3, 9), b=conv(9, 7), c=conv(7, 9), head=nn.Linear(9, 5)).double()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(model, share, parts=1, optimizer=None, steps=range(11), state=None, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    # Ranks need not have the same example.
    pruner = pk.Pruner(model, optimizer, images(size=6 + (share.start or 0)).double(), **OPTIONS | options)
    if state:
        pruner.load_state_dict(state)
    for step in steps:
        optimizer.zero_grad()
        x, y = (tensor[share] for tensor in batch(step, 8, torch.float64))
        for part in range(parts):
            with model.no_sync() if part < parts - 1 and hasattr(model, "no_sync") else nullcontext():
                (F.cross_entropy(model(x[part::parts]), y[part::parts]) / parts).backward()
        optimizer.step()
        with torch.no_grad():
            model(x)
        pruner.prune_every(3)
    return pruner


def mine():
    return slice(dist.get_rank(), None, 2)


@cache
def in_one_process(**options):
    model = build()
    return model, train(model, slice(None), **options)


def matches_one_process(model, optimizer=None, **options):
    pruner = train(model, mine(), optimizer=optimizer, **options)
    reference, expected = in_one_process(**options)
    assert pruner.done and [event.removed for event in pruner.history] == [event.removed for event in expected.history]
    assert_same([event.scores for event in pruner.history], [event.scores for event in expected.history], 1e-9)
    assert_same([whole(value) for value in model.state_dict().values()], list(reference.state_dict().values()), 1e-9)


def assert_in_step(model):
    for parameter in model.parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, 0)
        assert_same(parameter.detach(), first)


def ddp():
    matches_one_process(DistributedDataParallel(build()))


def distilled():
    model = DistributedDataParallel(build())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with pk.Pruner(model, optimizer, images().double(), distill=True, **OPTIONS) as pruner:
        for step in range(11):
            x, y = (tensor[mine()] for tensor in batch(step, 8, torch.float64))
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) + (term := pruner.distillation_loss(x))).backward()
            optimizer.step()
            pruner.prune_every(3)
    assert pruner.done and term > 0
    assert_in_step(model)


def pruned_once():
    model, x = DistributedDataParallel(build()), batch(0, 128, torch.float64)[0][mine()]
    assert pk.prune_once(model, x[:2], x.split(16), keep=pk.Macs(0.5), refine=3).done
    assert_in_step(model)


def gradients_are_averaged_after_prune_once_succeeds_or_fails():
    x = batch(0, 128, torch.float64)[0][mine()]
    for loss in (None, lambda model, x: 1 / 0):
        model = DistributedDataParallel(build())
        with suppress(pk.PruneError):
            pk.prune_once(model, x[:2], x.split(16), loss, keep=pk.Macs(0.5), refine=0)
        model(x).square().mean().backward()
        for gradient in (parameter.grad for parameter in model.parameters()):
            dist.broadcast(first := gradient.clone(), 0)
            assert torch.equal(gradient, first)


def every_ranks_batches_are_fitted():
    """Each rank has its own number of batches, whose inputs vary in its own half of the features."""
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3)).double()
    halves = torch.randn(2, 1024, 6).double() * torch.eye(2).repeat_interleave(3, 1)[:, None]
    together, alone, own = DistributedDataParallel(copy.deepcopy(dense)), copy.deepcopy(dense), halves[dist.get_rank()]
    pk.prune_once(together, own[:2], own.split(64 + 64 * dist.get_rank()), keep=pk.Macs(0.3), refine=0)
    pk.prune_once(alone, own[:2], halves.flatten(0, 1).split(64), keep=pk.Macs(0.3), refine=0)
    assert_in_step(together)
    for x in halves:
        assert (together.module(x) - dense(x)).norm() < 1.5 * (alone(x) - dense(x)).norm()


def static_graph():
    matches_one_process(DistributedDataParallel(build(), static_graph=True))


def bucket_views_and_no_sync():
    matches_one_process(DistributedDataParallel(build(), gradient_as_bucket_view=True), parts=2)


def static_graph_with_bucket_views():
    matches_one_process(DistributedDataParallel(build(), static_graph=True, gradient_as_bucket_view=True))


def unused_parameters():
    matches_one_process(DistributedDataParallel(build(), find_unused_parameters=True))


def comm_hook():
    model, calls = DistributedDataParallel(build()), []
    model.register_comm_hook(calls, lambda calls, bucket: calls.append(1) or default_hooks.allreduce_hook(None, bucket))
    matches_one_process(model)
    assert len(calls) == 11


def compressing_hooks():
    model = DistributedDataParallel(build())
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    assert train(model, mine(), steps=range(14)).done
    assert_in_step(model)
    model = DistributedDataParallel(build())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model, mine())
    assert all(torch.equal(p.grad, p.grad.half().double()) for p in model.parameters())


def zero_redundancy():
    model = DistributedDataParallel(build())
    matches_one_process(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def compiled_ddp():
    matches_one_process(torch.compile(DistributedDataParallel(build()), backend="aot_eager"))


def scores_that_differ_by_rank():
    for score in ("random", lambda group: torch.rand(group.width)):
        model = DistributedDataParallel(build())
        torch.manual_seed(dist.get_rank())
        assert train(model, mine(), score=score).done
        assert_in_step(model)


def resumed_within_a_window(from_first_rank, **options):
    model = DistributedDataParallel(build())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    pruner = train(model, mine(), optimizer=optimizer, steps=range(5), **options)
    saved = [json.dumps(pruner.state_dict()) if dist.get_rank() == 0 or not from_first_rank else None]
    pruner.close()
    if from_first_rank:
        dist.broadcast_object_list(saved)
    resumed = pk.load_state_dict(DistributedDataParallel(build()), model.state_dict())
    second = torch.optim.Adam(resumed.parameters(), 0.01)
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(resumed, mine(), optimizer=second, steps=range(5, 11), state=json.loads(saved[0]), **options).done
    assert_in_step(resumed)
    return resumed


def resume_from_the_first_ranks_state():
    """That holds all the scores, but only its own share of repair's sums."""
    resumed_within_a_window(True)
    for from_first_rank, options in ((True, {"repair": False}), (False, {})):
        train(unbroken := DistributedDataParallel(build()), mine(), **options)
        assert_same(resumed_within_a_window(from_first_rank, **options).state_dict(), unbroken.state_dict())


def blocks():
    model, options = build(), {"keep": pk.Macs(0.1), "min_channels": 3, "blocks": True}
    pruner = train(DistributedDataParallel(model), mine(), **options)
    assert pruner.done and not model.b.weight.numel() and pruner.history[-1].step < 11
    assert_in_step(model)


def refined():
    """The first rank saves the inputs of both, as the trainers' callbacks have it do."""
    options = {"refine": 4, "rounds": 2, "window": 3}
    train(unbroken := DistributedDataParallel(build()), mine(), **options)
    model = DistributedDataParallel(build())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    pruner = train(model, mine(), optimizer=optimizer, steps=range(5), **options)
    pruner.engine.calibrator.share_for_saving()
    dist.broadcast_object_list(saved := [pruner.state_dict()])
    pruner.__exit__(Exception)
    assert train(
        model, mine(), optimizer=optimizer, steps=range(5, 11), state=saved[0], **options
    ).engine.refinement_steps
    assert_in_step(model)
    assert_same(model.state_dict(), unbroken.state_dict(), 1e-9)


def disagreement_is_refused():
    pruner = pk.Pruner(DistributedDataParallel(build()), None, images().double())
    try:
        pruner.remove("a", [dist.get_rank()])
    except pk.PruneError as error:
        assert "same arguments" in str(error)
    assert not pruner.history


def sharded(model=None):
    model, mesh = model or build(), init_device_mesh("cpu", (2,))
    # On the CPU, torch 2.6 takes a second gather for a write to the weights, and refuses the backward pass.
    options = {"reshard_after_forward": False} if torch.__version__ < "2.7" else {}
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh, **options)
    return model


def fsdp():
    model = sharded()
    parameters = list(model.parameters())
    matches_one_process(model)
    assert all(p is q for p, q in zip(model.parameters(), parameters, strict=True))


def fsdp_by_magnitude_down_to_one_channel():
    matches_one_process(sharded(), score="l2", keep=pk.Channels(count=2))


def fsdp_gathers_one_tensor_at_a_time():
    model, gathers = sharded(), []
    kind = type(model.a.weight)
    full_tensor = kind.full_tensor

    def gather(tensor):
        from torch.multiprocessing.reductions import StorageWeakRef

        deadline = time.monotonic() + 10  # gloo's own thread lets go of a result a moment after it returns
        while not all(earlier.expired() for earlier in gathers):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        result = full_tensor(tensor)
        gathers.append(StorageWeakRef(result.untyped_storage()))
        return result

    kind.full_tensor = gather
    try:
        pruner = pk.Pruner(model, None, images().double())
        assert not gathers
        pruner.remove("a", [0])
    finally:
        kind.full_tensor = full_tensor
    assert len(gathers) == 6


CASES = [
    *(ddp, static_graph, bucket_views_and_no_sync, unused_parameters, comm_hook, compressing_hooks, zero_redundancy),
    *(compiled_ddp, scores_that_differ_by_rank, resume_from_the_first_ranks_state, disagreement_is_refused),
    *(static_graph_with_bucket_views, distilled, pruned_once, every_ranks_batches_are_fitted, blocks, refined),
    gradients_are_averaged_after_prune_once_succeeds_or_fails,
    *(fsdp, fsdp_by_magnitude_down_to_one_channel, fsdp_gathers_one_tensor_at_a_time),
]

if __name__ == "__main__":
    # FSDP2 calls these, and the CPU's stand-in for a stream lacks them in torch 2.6.
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for case in CASES:
        try:
            case()
            verdict = "ok"
        except Exception:
            verdict = traceback.format_exc()
        Path(sys.argv[1], f"{case.__name__}.{dist.get_rank()}").write_text(verdict)
    leave_together()
