"""Attaches hooks to a module in such a way that copies and pickles of the model do not inherit them.

The hooks also keep one key as they go on and off, so that compiled code sees the same hook in every window. torch's
own `register_forward_hook` does neither, which is why this writes to the module's hook tables directly.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_TABLES = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs")
_attached_keys: set[int] = set()

Before = Callable[[nn.Module, tuple, dict[str, Any]], Any]
After = Callable[[nn.Module, tuple, dict[str, Any], Any], Any]


class Attachment:
    """A forward pre-hook and a forward hook, both optional and both taking keyword arguments.

    `hooked` is false for a layer that the model calls through `.forward()`, which skips hooks. That method is wrapped.
    """

    def __init__(self, module: nn.Module, before: Before | None, after: After | None, hooked: bool) -> None:
        self._module, self._before, self._after, self._hooked = module, before, after, hooked
        self._key = RemovableHandle(OrderedDict()).id
        self._wrapper: _Forward | None = None

    def attach(self) -> None:
        if not self._hooked:
            self._wrapper = vars(self._module)["forward"] = _Forward(self._module, self._before, self._after)
            return
        _attached_keys.add(self._key)
        entries = (self._before, self._before and True, self._after, self._after and True)
        for name, entry in zip(_TABLES, entries, strict=True):
            if entry:
                table = getattr(self._module, name)
                table[self._key] = entry
                table.move_to_end(self._key, last=name != "_forward_hooks")  # next to the layer on both sides
                # Both copy and pickle ask the instance, so a table can leave our entries out without changing class.
                table.__reduce_ex__ = partial(_reduce_without_attachments, weakref.ref(table))

    def detach(self) -> None:
        if self._wrapper:
            self._wrapper.remove()
        self._wrapper = None
        _attached_keys.discard(self._key)
        for name in _TABLES:
            table = getattr(self._module, name)
            table.pop(self._key, None)
            if _attached_keys.isdisjoint(table):
                vars(table).pop("__reduce_ex__", None)


def _reduce_without_attachments(table: Callable[[], Any], protocol: int) -> tuple:
    return OrderedDict, (), None, None, iter([item for item in table().items() if item[0] not in _attached_keys])


class _Forward:
    """Takes the place of a module's `forward`, and pickles as the plain one."""

    def __init__(self, module: nn.Module, before: Before | None, after: After | None) -> None:
        self.module, self.before, self.after = module, before, after
        self.shadowed = vars(module).get("forward")
        self.forward = self.shadowed or partial(type(module).forward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.before:
            args, kwargs = self.before(self.module, args, kwargs) or (args, kwargs)
        result = self.forward(*args, **kwargs)
        if self.after:
            self.after(self.module, args, kwargs, result)
        return result

    def __reduce__(self) -> tuple:
        return partial, (self.forward,)

    def remove(self) -> None:
        self.before = self.after = None
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.shadowed:
                vars(self.module)["forward"] = self.shadowed
