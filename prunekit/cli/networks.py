"""VGG and ResNet for small images, which `--model` knows by name."""

import torch.nn.functional as F
from torch import Tensor, nn

VGG_STAGES = {"vgg11": (1, 1, 2, 2, 2), "vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
RESNET_BLOCKS = {"resnet20": 3, "resnet56": 9}
NAMES = [*VGG_STAGES, *RESNET_BLOCKS]


def build(name: str, channels: int, classes: int, width: float = 1.0) -> nn.Module:
    """Build one of the command line's small-image networks, for loading a run's weights.

    Args:
        name: "vgg11", "vgg16", "vgg19", "resnet20" or "resnet56".
        channels: The colours of an image.
        classes: The number of logits.
        width: The run's `--width`.

    Returns:
        The dense network, with random weights.

    Raises:
        KeyError: If the name is unknown.

    Examples:
        >>> from prunekit.cli.networks import build
        >>> network = build("resnet20", 1, 10)
    """
    if name in VGG_STAGES:
        return VGG(VGG_STAGES[name], channels, classes, width)
    return ResNet(RESNET_BLOCKS[name], channels, classes, width)


def _conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _scaled(channels: int, width: float) -> int:
    return max(round(channels * width), 2)


class VGG(nn.Module):
    def __init__(self, stages: tuple[int, ...], channels: int, classes: int, width: float) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for depth, outputs in zip(stages, (64, 128, 256, 512, 512), strict=True):
            for _ in range(depth):
                layers += [*_conv_norm(channels, _scaled(outputs, width)), nn.ReLU(inplace=True)]
                channels = _scaled(outputs, width)
            layers.append(nn.MaxPool2d(2, ceil_mode=True))  # rounding up lets an image of any size through
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_norm(inputs, outputs, stride=stride)
        self.conv2, self.bn2 = _conv_norm(outputs, outputs)
        self.shortcut = nn.Sequential(*(_conv_norm(inputs, outputs, 1) if stride > 1 else ()))
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Subsampling first equals a strided 1x1 conv, which oneDNN trains wrongly when it is narrow.
        skipped = F.avg_pool2d(x, 1, self.stride) if self.stride > 1 else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.shortcut(skipped))


class ResNet(nn.Module):
    def __init__(self, blocks: int, channels: int, classes: int, width: float) -> None:
        super().__init__()
        first, second, third = (_scaled(outputs, width) for outputs in (16, 32, 64))

        def stage(inputs: int, width: int, stride: int) -> nn.Sequential:
            return nn.Sequential(Block(inputs, width, stride), *(Block(width, width, 1) for _ in range(blocks - 1)))

        self.conv1, self.bn1 = _conv_norm(channels, first)
        self.layer1 = stage(first, first, 1)
        self.layer2 = stage(first, second, 2)
        self.layer3 = stage(second, third, 2)
        self.fc = nn.Linear(third, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.fc(x.mean((2, 3)))
