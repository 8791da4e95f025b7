"""Read what `pk.load_state_dict` or `pk.from_pretrained` was given: a state dict, a file or a Hugging Face folder.

A folder's weights are checked against its index of shards, and against the manifest that `saving.py` wrote.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief, some
from ...surgery.loading.checkpoints import ADAPTERS_ALONE, SAME_MODEL
from ...surgery.loading.weight_files import read_weights, refuse_lfs_pointer
from .key_names import has_place, with_own_keys
from .models import is_transformers_model
from .saving import ADAPTER_CONFIG, CONFIG, FORMAT, MANIFEST, VERSION

_REMEDY = "Copy the folder again, or save the model again with pk.save_pretrained."
_WEIGHT_FILES = [  # in order of preference; {} takes a variant such as ".fp16"
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
    "diffusion_pytorch_model{}.safetensors",
    "diffusion_pytorch_model.safetensors.index{}.json",
]


@dataclass
class Checkpoint:
    """A state dict or training checkpoint, and where it came from."""

    state: Any
    path: Path | None = None
    files: dict[str, Path] = field(default_factory=dict)  # the file of each key, if it came from a folder
    config: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)  # the content of prunekit.json, if there is one

    @classmethod
    def read(cls, source: Any, variant: str | None = None) -> "Checkpoint":
        """`source` is a state dict, or the path of a file, of a folder or of an index of shards."""
        if not isinstance(source, str | os.PathLike):
            return cls(source)
        path = Path(source).expanduser()
        if not path.is_dir() and path.suffix != ".json":
            return cls(read_weights(path), path)
        folder = path if path.is_dir() else path.parent
        saved = cls({}, folder, {}, folder / CONFIG if (folder / CONFIG).exists() else None, _read_manifest(folder))
        saved._read_files(_weights_file(path, variant) if path.is_dir() else path)
        if saved.manifest:
            saved._check_manifest()
        return saved

    def _read_files(self, first: Path) -> None:
        weight_map = read_json(first).get("weight_map") if first.suffix == ".json" else {}
        if first.suffix == ".json" and not (weight_map and isinstance(weight_map, dict)):
            raise PruneError(f"{first} is no index of shards. Pass the folder that holds the weights.")
        # A name in the index may not lead out of the folder.
        files = {key: first.parent / Path(str(name)).name for key, name in (weight_map or {}).items()}
        for file in sorted(set(files.values())) or [first]:
            keys = [key for key in files if files[key] == file]
            try:
                tensors = read_weights(file)
            except PruneError as error:
                if not keys:
                    raise
                raise PruneError(f"{error} It should hold {some((f'`{key}`' for key in keys), 2)}.") from error
            if not isinstance(tensors, Mapping):
                raise PruneError(f"{file} holds no state dict. {_REMEDY}")
            if missing := [key for key in keys if key not in tensors]:
                raise PruneError(f"{file} lacks `{missing[0]}`, which {first.name} says it holds. {_REMEDY}")
            self.state |= {key: tensors[key] for key in keys or tensors}
            self.files |= dict.fromkeys(keys or tensors, file)

    def _check_manifest(self) -> None:
        for key, tensor in self.state.items():
            if (shape := self.manifest["shapes"].get(key)) != list(tensor.shape):
                expected = "does not list it" if shape is None else f"says {tuple(shape)}"
                raise PruneError(
                    f"`{key}` has shape {tuple(tensor.shape)} in {self.files[key]}, but {MANIFEST} {expected}, so the "
                    f"two are from different models. {_REMEDY}"
                )

    def state_for(self, model: nn.Module) -> Any:
        """Return the state under the model's own keys. A model that is wider than the saved one ever was is refused."""
        own = model.state_dict()
        for key, shape in self.manifest.get("dense_shapes", {}).items():
            if key in own and any(now > dense for now, dense in zip(own[key].shape, shape, strict=False)):
                found = f"`{key}` was pruned from shape {tuple(shape)}, and has {tuple(own[key].shape)} in this model."
                raise PruneError(f"{found} {SAME_MODEL}")
        is_flat = isinstance(self.state, Mapping) and all(isinstance(x, Tensor) for x in self.state.values())
        if not is_flat or self.manifest or not is_transformers_model(model):
            return self.state
        if not self.files and all(has_place(model, str(key)) for key in self.state):
            return self.state
        state, sources = with_own_keys(model, self.state)
        self.files |= {key: self.files[source] for key, source in sources.items() if source in self.files}
        return state if any(has_place(model, key) for key in sources) else self.state

    @contextmanager
    def naming_files(self) -> Iterator[None]:
        """Begin any PruneError that is raised inside with the file that holds the tensor it names."""
        try:
            yield
        except PruneError as error:
            if self.path is None:
                raise
            named = (file for key, file in self.files.items() if f"`{key}`" in str(error))
            files = set(self.files.values())
            raise PruneError(f"{next(named, files.pop() if len(files) == 1 else self.path)}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path, content := path.read_bytes())
        found = json.loads(content)
    except OSError as error:
        raise PruneError(f"Cannot read {path} ({brief(error)}). {_REMEDY}") from error
    except ValueError as error:
        raise PruneError(f"Cannot read {path}, which is cut off or damaged ({brief(error)}). {_REMEDY}") from error
    if not isinstance(found, dict):
        raise PruneError(f"{path} holds no JSON object. {_REMEDY}")
    return found


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (path := folder / MANIFEST).exists():
        return {}
    manifest = read_json(path)
    is_ours = manifest.get("format") == FORMAT
    if is_ours and manifest.get("version") != VERSION:
        raise PruneError(
            f"{path} has format version {manifest.get('version')!r}, and this prunekit reads up to {VERSION}. "
            "Upgrade prunekit."
        )
    if not is_ours or not all(isinstance(manifest.get(name), dict) for name in ("shapes", "dense_shapes")):
        raise PruneError(f"{path} is not what pk.save_pretrained writes. {_REMEDY}")
    return manifest


def holds_adapters_alone(folder: Path) -> bool:
    has_adapters = any(folder.glob(ADAPTER_CONFIG)) or any(folder.glob(f"*/{ADAPTER_CONFIG}"))
    return has_adapters and not any((folder / name.format("")).exists() for name in [*_WEIGHT_FILES, MANIFEST])


def _weights_file(folder: Path, variant: str | None) -> Path:
    names = [name.format(f".{variant}" if variant else "") for name in _WEIGHT_FILES]
    found = [name for name in names if (folder / name).exists()]
    if found[:2] == names[:2]:
        raise PruneError(f"{folder} holds both {names[0]} and {names[1]}, from two saves. Remove the older one.")
    if found:
        return folder / found[0]
    if holds_adapters_alone(folder):
        raise PruneError(f"{folder} {ADAPTERS_ALONE}")
    raise PruneError(f"{folder} holds neither {names[0]} nor {names[1]}. Pass the folder that the model was saved to.")
