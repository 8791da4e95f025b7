"""Private names of torch that the other parts need. A new release of torch may move them, so they are listed once."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import arg_tree_leaves, tree_leaves

__all__ = ["TorchDispatchMode", "arg_tree_leaves", "tree_leaves"]
