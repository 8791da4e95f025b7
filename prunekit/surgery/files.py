"""Read stored weights without running any code from the file."""

import os
from typing import Any

import torch

from ..errors import PruneError, brief
from ..utils.extras import require


def read_weights(path: str | os.PathLike) -> Any:
    """A file from `torch.save` or safetensors, told apart by content."""
    try:
        with open(path, "rb") as file:
            if file.read(9)[8:] != b"{":
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True)
        return require("safetensors.torch").load_file(path)
    except PruneError:
        raise
    except OSError as error:
        raise PruneError(f"Cannot read {os.fspath(path)}: {error.strerror or error}. Check the path.") from error
    except Exception as error:
        raise PruneError(
            f"{os.fspath(path)} holds no plain weights ({brief(error)[:120]}). "
            "Write it with torch.save(model.state_dict(), path) or with safetensors."
        ) from error
