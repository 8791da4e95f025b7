"""What the accuracy benchmarks share: Fashion-MNIST, three networks, their checkpoints and one fine-tuning loop."""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import prunekit as pk
from prunekit.cli import datasets, networks
from prunekit.cli.output import write_atomically

CACHE = Path(__file__).parent / ".cache"
BATCH, TRAINING = 64, 50_000  # the other 10,000 training images are for validation
STEPS, PERIOD = 240, 8
# Dense steps, their peak rate, and the rate while and after pruning.
TRAINING_OF = {"vgg": (2000, 0.1, 0.02), "resnet": (2000, 0.1, 0.02), "resnet18": (1500, 0.05, 0.02)}


def six_conv_vgg():
    layers, channels = [], 1
    for width in (16, 32, 64):
        for _ in range(2):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 9, 10))


def build(name, pretrained=False):
    if name == "resnet18":
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, in_chans=1, num_classes=10)
    else:
        model = six_conv_vgg() if name == "vgg" else networks.ResNet(1, 1, 10, width=1)
    return model.to(memory_format=torch.channels_last)


@cache
def split(name):
    """Images and labels of `training`, `validation` or `test`."""
    data = datasets.load("fashion-mnist", None)
    source = data.held_out if name == "test" else data.train
    part = {"training": slice(TRAINING), "validation": slice(TRAINING, None), "test": slice(None)}[name]
    return (source.images[part] / 255 - 0.286) / 0.353, source.labels[part]


def batches(seed, steps):
    images, labels = split("training")
    generator = torch.Generator().manual_seed(seed)
    order = torch.cat(
        [torch.randperm(TRAINING, generator=generator) for _ in range(math.ceil(steps * BATCH / TRAINING))]
    )
    for indices in order[: steps * BATCH].split(BATCH):
        yield images[indices], labels[indices]


def example():
    return split("training")[0][:BATCH]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, weight_decay=5e-4)


def train(model, optimizer, data, rate, before_update=None, after_update=None, teacher=None):
    """`after_update` may return a new optimizer."""
    model.train()
    for step, (x, y) in enumerate(data):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        if teacher:
            loss = (loss + pk.distill.kl_loss(logits, teacher(x))) / 2
        loss.backward()
        if before_update:
            before_update()
        optimizer.step()
        optimizer = (after_update and after_update()) or optimizer


def fine_tune(name, seed, model, optimizer, steps, **options):
    """A level rate for two thirds of the steps, then linearly down to zero."""

    def rate(step):
        return TRAINING_OF[name][2] * min(1, 3 * (steps - step) / steps)

    train(model, optimizer, batches(1000 + seed, steps), rate, **options)


def dense(name, seed):
    path = CACHE / f"{name}-{seed}.pt"
    torch.manual_seed(seed)
    model = build(name, pretrained=not path.exists())
    if not path.exists():
        steps, peak, _ = TRAINING_OF[name]
        train(model, sgd(model), batches(seed, steps), lambda s: peak * min((s + 1) / 0.15, (steps - s) / 0.85) / steps)
        CACHE.mkdir(exist_ok=True)
        write_atomically(path, lambda partial: torch.save(model.state_dict(), partial))
    model.load_state_dict(torch.load(path, weights_only=True))
    return model


@torch.no_grad()
def evaluate(model, part):
    """Accuracy in per cent, and the loss."""
    images, labels = split(part)
    logits = torch.cat([model.eval()(x) for x in images.split(125)])
    return 100 * (logits.argmax(1) == labels).double().mean().item(), F.cross_entropy(logits, labels).item()
