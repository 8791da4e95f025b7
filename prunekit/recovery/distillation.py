"""The parts that `prunekit.distill` offers for a distillation of the user's own: a teacher and two losses.

`distiller.py` also copies the dense model with `Teacher`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PruneError
from ..runtime import map_tensors, tensors_in, widened
from ..runtime.offloading import copy_with, held_tensors
from ..runtime.wrappers import Wrappers


class Teacher:
    """A frozen copy of a model as it is now, in eval mode. Make it before pruning, and call it like the model.

    It keeps no graph. Its outputs come back on the inputs' device, in float32 or better. It is not a module, so a
    model that holds it neither saves, trains nor prunes it.

    Args:
        model: The module to copy, with or without its wrappers.
        device: Where the copy lives. By default each tensor stays on its device.
        dtype: The copy's floating-point type, such as `torch.bfloat16`.

    Raises:
        PruneError: If the model is sharded, or `dtype` is no floating-point type.

    Examples:
        >>> pk.distill.Teacher(model)(x).shape
        torch.Size([16, 10])
    """

    def __init__(
        self, model: nn.Module, device: str | torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        wrappers = Wrappers(model)
        if wrappers.sharded:
            raise PruneError("A sharded model cannot be copied. Make the Teacher before fully_shard.")
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise PruneError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}.")
        self._device, self._dtype = device, dtype
        copies = {tensor: self._moved(tensor.detach(), copy=True) for tensor in held_tensors(wrappers.model)}
        self.model = copy_with(wrappers.model, copies).eval()

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next((tensor.device for tensor in tensors_in((args, kwargs))), None)
        args, kwargs = map_tensors(self._moved, (args, kwargs))
        result = self.model(*args, **kwargs)
        return map_tensors(lambda x: widened(x.to(device)) if x.is_floating_point() else x.to(device), result)

    def _moved(self, tensor: Tensor, copy: bool = False) -> Tensor:
        return tensor.to(device=self._device, dtype=self._dtype if tensor.is_floating_point() else None, copy=copy)


def kl_loss(student: Any, teacher: Any, temperature: float = 4.0, dim: int = 1) -> Tensor:
    """T² x KL(teacher ‖ student) of the logits softened by T, averaged over examples and positions.

    Args:
        student: Logits, or containers of them. For containers, the mean runs over the tensors that both have.
        teacher: The teacher's, of the same shape.
        temperature: T.
        dim: The dimension that holds the classes.

    Returns:
        A scalar to add to the loss.

    Raises:
        PruneError: If the two differ in structure or shape, or `dim` holds no classes.

    Examples:
        >>> teacher = pk.distill.Teacher(model)
        >>> loss = pk.distill.kl_loss(model(x), teacher(x))
    """
    if not temperature > 0:
        raise PruneError(f"temperature must be positive, not {temperature}.")
    losses = []
    for ours, theirs in _pairs(student, teacher, "the output"):
        if not -ours.dim() <= dim < ours.dim() or ours.shape[dim] < 2:
            raise PruneError(
                f"Shape {tuple(ours.shape)} has no classes along dim={dim}. Pass the logits alone, and their dim."
            )
        losses.append(kl_divergence(widened(ours) / temperature, widened(theirs) / temperature, dim))
    if not losses:
        raise PruneError("The two outputs share no floating-point tensor. Pass the student's and the teacher's logits.")
    return torch.stack(losses).mean() * temperature**2


def class_centre_loss(student: Tensor, teacher: Tensor, labels: Tensor, ignore_index: int = 255) -> Tensor:
    """A distillation loss for segmentation, from the mean logits of each label in each example.

    It is the mean KL from the teacher's softmaxed centres to the student's, plus the mean squared difference between
    the two models' cosine similarities of every position to every centre. An example with no label adds zero.

    Args:
        student: Logits of shape [examples, classes, *positions].
        teacher: The teacher's, of the same shape.
        labels: Integers of shape [examples, *positions].
        ignore_index: A label that has no centre.

    Returns:
        A scalar to add to the loss.

    Raises:
        PruneError: If the shapes do not fit, or the labels are not integers.

    Examples:
        >>> logits, labels = torch.randn(2, 5, 8, 8), torch.randint(5, (2, 8, 8))
        >>> loss = pk.distill.class_centre_loss(logits, logits + 0.1, labels)
    """
    ((student, teacher),) = _pairs(student, teacher, "the logits")
    if labels.dim() == student.dim() and labels.shape[1] == 1:
        labels = labels[:, 0]
    if student.dim() < 3 or labels.shape != (len(student), *student.shape[2:]) or labels.is_floating_point():
        raise PruneError(
            f"Logits of shape {tuple(student.shape)} need integer labels with the same examples and positions, "
            f"not {labels.dtype} of shape {tuple(labels.shape)}."
        )
    total = widened(student.flatten()[:0]).sum()  # zero, but part of the graph
    with torch.autocast(student.device.type, enabled=False):
        for ours, theirs, truth in zip(student.flatten(2), teacher.flatten(2), labels.flatten(1), strict=True):
            present, members, counts = truth.long().unique(return_inverse=True, return_counts=True)
            kept = present != ignore_index
            if kept.any():
                centres, cosines = _centres_and_cosines(widened(ours), members, counts, kept)
                their_centres, their_cosines = _centres_and_cosines(widened(theirs), members, counts, kept)
                total = total + kl_divergence(centres, their_centres, 0)
                total = total + F.mse_loss(cosines, their_cosines.to(cosines))
    return total / len(student)


def _centres_and_cosines(logits: Tensor, members: Tensor, counts: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres as [classes, centres], and their cosines with each position as [centres, positions]."""
    centres = (logits.new_zeros(len(logits), len(counts)).index_add(1, members, logits) / counts)[:, kept]
    lengths = torch.linalg.vector_norm(logits, dim=0).clamp_min(1e-8)
    # A matrix product needs far less memory than a broadcast over positions x centres x classes.
    return centres, F.normalize(centres, dim=0, eps=1e-8).T @ logits / lengths


def kl_divergence(student: Tensor, teacher: Tensor, dim: int) -> Tensor:
    """KL(teacher ‖ student) from logits, averaged over every dimension but `dim`."""
    is_masked = teacher.isneginf().all(dim, keepdim=True)  # a row with no class left has no distribution
    student, teacher = student.masked_fill(is_masked, 0), teacher.masked_fill(is_masked, 0)
    target = teacher.softmax(dim)
    # A class that both mask with -inf has no probability, and must add zero, not NaN.
    terms = torch.where(target > 0, target * (teacher.log_softmax(dim) - student.log_softmax(dim)), 0)
    return terms.sum(dim).mean()


def _pairs(student: Any, teacher: Any, where: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the floating-point tensors of two outputs. Keys that only one has, such as a training head, are skipped."""
    if isinstance(student, Tensor) and isinstance(teacher, Tensor):
        if student.shape != teacher.shape:
            raise PruneError(
                f"At {where} the student has shape {tuple(student.shape)}, the teacher {tuple(teacher.shape)}."
            )
        if student.is_floating_point():
            yield student, teacher.detach().to(student.device)
    elif isinstance(student, Mapping) and isinstance(teacher, Mapping):
        for key in student:
            yield from _pairs(student[key], teacher.get(key), f"{where}[{key!r}]")
    elif isinstance(student, list | tuple) and isinstance(teacher, list | tuple) and len(student) == len(teacher):
        for number, (ours, theirs) in enumerate(zip(student, teacher, strict=True)):
            yield from _pairs(ours, theirs, f"{where}[{number}]")
    elif teacher is not None and list(tensors_in(student)):
        raise PruneError(f"At {where} the student and the teacher differ in structure. Pass the parts to compare.")
