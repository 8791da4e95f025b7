"""The time to construct a pruner for published models, and how time and memory grow with depth.

python benchmarks/construction.py
"""

import multiprocessing
import resource
import time

import timm
import torch
import torchvision
import transformers
from torchvision.models.resnet import Bottleneck, ResNet

import prunekit as pk

IMAGES = """vgg11_bn resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v3_small efficientnet_b0 googlenet
    shufflenet_v2_x0_5 swin_t res2net50_26w_4s convnext_atto vit_small_patch16_224 rexnet_100 mixnet_s""".split()


def published():
    images, clips, tokens = torch.randn(2, 3, 64, 64), torch.randn(2, 3, 4, 64, 64), torch.randint(100, (2, 12))
    for name in IMAGES:
        if name in torchvision.models.list_models():
            yield (
                name,
                torchvision.models.get_model(name, **{"init_weights": False} if name == "googlenet" else {}),
                images,
            )
        else:
            yield name, timm.create_model(name, **{"img_size": 64} if "vit" in name else {}), images
    for name in ("r3d_18", "swin3d_t"):
        yield name, torchvision.models.get_model(name), clips
    yield "BERT base", transformers.BertForSequenceClassification(transformers.BertConfig()), tokens
    yield "GPT-2", transformers.GPT2LMHeadModel(transformers.GPT2Config()), tokens


def deep(times):
    """ResNet-152, with so many times the blocks in each stage."""
    return ResNet(Bottleneck, [times * blocks for blocks in (3, 8, 36, 3)])


def seconds(model, example):
    start = time.perf_counter()
    pk.Pruner(model, None, example)
    return time.perf_counter() - start


def depth(times):
    """In a process of its own, since peak memory only ever rises."""
    example = torch.randn(2, 3, 32, 32)
    seconds(torchvision.models.resnet18(), example)
    model, before = deep(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds(model, example), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    for times in (1, 3, 10):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print("{:2} x ResNet-152 {:5.1f} s {:5.0f} MiB".format(times, *pool.apply(depth, [times])), flush=True)
    seconds(torchvision.models.resnet18(), torch.randn(2, 3, 32, 32))  # imports
    for name, model, example in published():
        print(f"{name:24} {seconds(model, example):4.1f} s", flush=True)
