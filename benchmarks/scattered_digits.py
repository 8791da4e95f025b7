"""A detection data set that needs no download: scikit-learn's handwritten digits, pasted on its two photographs.

The digits are the UCI set of Alpaydin and Kaynak. No digit appears in more than one split.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

SIZE = 96
SPLITS = {"train": (1600, range(1200)), "val": (300, range(1200, 1500)), "test": (300, range(1500, 1797))}


def write(root):
    """Gives the path of the data set's YAML file."""
    root, digits, photographs = Path(root).absolute(), load_digits(), load_sample_images().images
    random = np.random.default_rng(0)
    for split, (count, rows) in SPLITS.items():
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            top, left = random.integers(427 - SIZE), random.integers(640 - SIZE)
            image, lines = Image.fromarray(photographs[number % 2][top : top + SIZE, left : left + SIZE] // 2), []
            for corner in random.permutation(4)[: random.integers(2, 5)]:
                row, side = random.choice(rows), int(random.integers(16, SIZE // 2))
                x, y = (int(half * SIZE // 2 + random.integers(SIZE // 2 - side)) for half in divmod(corner, 2))
                ink = Image.fromarray((digits.images[row] * 15).astype("uint8")).resize((side, side))
                image.paste(tuple(random.integers(140, 256, 3).tolist()), (x, y), ink)
                box = np.array([x + side / 2, y + side / 2, side, side]) / SIZE
                lines.append(" ".join(map(str, [digits.target[row], *box])))
            image.save(root / f"images/{split}/{number}.png")
            (root / f"labels/{split}/{number}.txt").write_text("\n".join(lines))
    names = "zero one two three four five six seven eight nine".split()
    (root / "data.yaml").write_text(json.dumps({"names": names, **{split: f"images/{split}" for split in SPLITS}}))
    return root / "data.yaml"
