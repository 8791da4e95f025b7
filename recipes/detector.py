"""Prune a detector of transformers, such as DETR or RT-DETR, from photos with no boxes.

    python recipes/detector.py photos --out small

Load the result with pk.from_pretrained. Needs prunekit[huggingface,recipes].
"""

import argparse
import copy
from pathlib import Path

from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import prunekit as pk


def detect(model, batch):
    """The model also returns its hidden states. Without them, the widths that they have may shrink too."""
    result = model(**batch)
    return {"logits": result.logits, "boxes": result.pred_boxes}


def prune(model, batches, keep=0.8, **options):
    return pk.prune_once(model, batches[0], batches, keep=pk.Macs(keep), forward=detect, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=480, help="pixels a side")
    parser.add_argument("--images", type=int, default=256, help="the most to use")
    parser.add_argument("--keep", type=float, default=0.8, help="the share of the MACs")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    given = parser.parse_args()
    files = sorted(x for x in given.photos.rglob("[!.]*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    photos = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files[: given.images]]
    if len(photos) < 4 or given.out.exists():
        parser.error(f"It takes at least 4 photos, and an --out that does not exist. There are {len(photos)} photos.")
    processor = AutoImageProcessor.from_pretrained(given.model, size={"height": given.size, "width": given.size})
    batches = [dict(processor(photos[n : n + 2], return_tensors="pt")) for n in range(0, len(photos), 2)]
    dense = AutoModelForObjectDetection.from_pretrained(given.model)
    model = copy.deepcopy(dense)
    prune(model, [batch for n, batch in enumerate(batches) if n % 8], given.keep)
    pk.save_pretrained(model, given.out)
    processor.save_pretrained(given.out)
    print(pk.compare(dense, model, batches[::8], forward=detect))
