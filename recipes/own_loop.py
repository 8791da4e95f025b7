"""Train a VGG on scikit-learn's digits, and remove its least useful conv filter every 30 steps.

The loop is an ordinary one. The optimizer keeps its momentum, and no tensor leaves its device.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit as pk

EPOCHS = 40


def vgg() -> nn.Module:
    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    first = *conv(1, 16), *conv(16, 16), nn.MaxPool2d(2)
    second = *conv(16, 32), *conv(32, 32), nn.MaxPool2d(2)
    classifier = nn.Flatten(), nn.Linear(32 * 2 * 2, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*first, *second, *classifier)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
labels = torch.tensor(digits.target, device=device)
train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)
loader = DataLoader(TensorDataset(train_x, train_y), batch_size=64, shuffle=True)

model = vgg().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
dense = pk.count(model, train_x[:1])

# Without `ignore`, the classifier's hidden neurons would go first.
with pk.Pruner(model, optimizer, train_x[:2], ignore=[nn.Linear]) as pruner:
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()
            if event := pruner.prune_every(30):
                print(f"step {event.step:3}: removed {event.removed}, {event.macs:,} MACs left")

# A pruned state dict is an ordinary one, and a fresh dense model can take it.
small = pk.load_state_dict(vgg().to(device), model.state_dict()).eval()
accuracy = (small(test_x).argmax(1) == test_y).float().mean()
print(f"{dense} became {pk.count(small, test_x[:1])}, with accuracy {accuracy:.1%}")
