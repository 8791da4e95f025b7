"""The user's own function as a criterion."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import PruneError, brief
from ..records import Group
from .criterion import ScoreInputs


def ask(score: Callable[[Group], Any], inputs: ScoreInputs, number: int) -> np.ndarray:
    group = inputs.view(number)
    result = score(group)
    try:
        scores = torch.as_tensor(result).detach().cpu().double().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"score must return a tensor, but for `{group.name}` did not: {brief(error)}.") from error
    if scores.shape != (group.width,):
        raise PruneError(f"score gave shape {scores.shape} for `{group.name}`. Return one a unit: ({group.width},).")
    return scores
