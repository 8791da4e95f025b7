"""A frozen teacher, and distillation losses that stay small in memory."""

from .recovery.distillation import Teacher, class_centre_loss, kl_loss

__all__ = ["Teacher", "class_centre_loss", "kl_loss"]
