"""Find the residual branches that `blocks=True` may remove.

One pass is recorded on a `Tape`. At each sum of two tensors, a side is the set of operations that only that operand
depends on, and is held as their positions on the tape. If one side is a shortcut, the other is a branch.
`channels.grouping.with_blocks` then makes each branch a group of one unit.
"""

import heapq
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..layers.removed import BRANCH, NONE, cache_index, marker, marker_of
from ..layers.rules import SIZE_PREFIX
from ..runtime import is_a, stored_tensors
from .example import Example
from .parts import Block, BlockEnd
from .tracing.sandbox import Deterministic, intercept, sandbox
from .tracing.tape import SUMS, Slot, Tape

_ATTENTION = ("scaled_dot_product_attention", "softmax")
_PRODUCTS = ("scaled_dot_product_attention", "matmul", "__matmul__", "bmm", "baddbmm", "mm", "einsum")


class _Call(NamedTuple):
    """One call of a module, with slots for its tensors."""

    module: str
    operations: range  # its positions on the tape
    arguments: dict[str, Any]
    results: list[Any]
    as_tuple: bool


def find_branches(model: nn.Module, example: Example) -> list[tuple[Block, str | None]]:
    """Return the blocks in the order of their sums, each with the reason why it cannot be removed, or None."""
    with sandbox(model):
        recording = _Recording(model, example)
        found = list(recording.branches())
        holders = Counter(position for branch, *_ in found for position in branch)
        # Blocks inside one another may mark the same module, so they must mark it alike.
        blocks = [
            recording.describe(branch, result, needs_copy or any(holders[position] > 1 for position in branch))
            for branch, result, needs_copy in found
        ]
    # An adapter is added to its layer's result too, but is part of that layer.
    adapted = tuple(f"{path}." for path, module in model.named_modules() if is_a(module, "BaseTunerLayer"))
    return [(block, lock) for block, lock in blocks if not any(path.startswith(adapted) for path in block.skips)]


class _Recording:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example, self.tape, self.calls = model, example, Tape(), list[_Call]()
        self.stored = {key: x for key, x in stored_tensors(model).items() if SIZE_PREFIX not in key}
        self.keys = {tensor: key for key, tensor in self.stored.items()}
        for name, module in itertools.islice(model.named_modules(), 1, None):
            if not marker_of(module):
                intercept(module, partial(self._around, name, module))
        with Deterministic(model), self.tape:
            result = example.run(model, training=False)
        self.tape.keep(result)
        operations = self.tape.operations
        self.maker = {slot: position for position, operation in enumerate(operations) for slot in operation.writes}
        self.live = {len(operations)}  # the operations that the outputs depend on; the last position is the return
        for position in reversed(range(len(operations))):
            if any(self._readers(slot) for slot in operations[position].writes):
                self.live.add(position)
        self.learned: set[Slot] = set()  # the slots that depend on a parameter or buffer
        for position, operation in enumerate(operations):
            if self._tensors({position}) or not self.learned.isdisjoint(operation.reads):
                self.learned.update(operation.writes)

    def _around(self, name: str, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        arguments = {word: self.tape.slot(x) for word, x in [*zip(names, args, strict=False), *kwargs.items()]}
        start = len(self.tape.operations)
        result = forward(*args, **kwargs)
        results = list(map(self.tape.slot, result if type(result) is tuple else [result]))
        self.calls.append(
            _Call(name, range(start, len(self.tape.operations)), arguments, results, type(result) is tuple)
        )
        return result

    def branches(self) -> Iterator[tuple[set[int], Slot, bool]]:
        """Yield each branch's operations and result, and whether the shortcut must be copied once the branch is gone.

        A shortcut has at most one weight, which is a projection, and fewer than the branch.
        """
        for position, operation in enumerate(self.tape.operations):
            if operation.name not in SUMS or position not in self.live or len(set(operation.reads)) != 2:
                continue
            sides = [(self._exclusive(slot, position), slot) for slot in operation.reads]
            (shortcut, kept), (branch, result) = sorted(sides, key=lambda side: self._weights(side[0]))
            fits = self.tape.shapes[kept.number] == self.tape.shapes[operation.writes[0].number]
            forked = not self._sources(branch).isdisjoint({kept, *self._sources(shortcut)})
            if fits and forked and self._weights(shortcut) < min(self._weights(branch), 2):
                written = not self.tape.overwritten.isdisjoint([*operation.reads, *operation.writes])
                yield branch, result, written or max(self.tape.readers[kept]) > position

    def describe(self, branch: set[int], result: Slot, needs_copy: bool) -> tuple[Block, str | None]:
        """Return a branch as a `Block`, with the reason why it cannot be removed, or None."""
        calls = self._outermost_calls(branch)
        inside = tuple(f"{call.module}." for call in calls)
        read, others = self._tensors(branch), self._tensors(self.live - branch - {len(self.tape.operations)})
        keys = [key for key, x in self.stored.items() if key.startswith(inside) or (x in read and x not in others)]
        holders = Counter(self.stored.values())
        shared = [key for key in keys if self.stored[key] in others or holders[self.stored[key]] > 1]
        shared += [self.keys[x] for x in read & others if _is_weight(x)]
        tensors = {key: (tuple(x.shape), x.dim_order()) for key in keys if (x := self.stored[key]).dim()}
        results = {call.module: self._results(call, branch) for call in calls}
        skips = {c.module: marker(results[c.module], c.as_tuple, self._caches(c), not needs_copy) for c in calls}
        odd = [name for name, words in results.items() if "" in words]
        ends = self._ends(calls, branch, result)
        block = Block(self._name(inside, read), skips, tensors, ends, self._hosts(branch, calls))
        if shared:
            return block, f"`{shared[0]}` is also used outside it. Give the block its own"
        if odd:
            return block, f"`{odd[0]}` returns something other than a tensor or a tuple of tensors"
        if not ends:
            return block, "its layers are functions in the code around it. Move them into a module of their own"
        return block, None

    def _hosts(self, branch: set[int], calls: list[_Call]) -> list[str]:
        """Find the module whose own code multiplies the branch's activations, as in `q @ k`, and no others."""

        def products(positions: Iterable[int]) -> set[int]:
            return {at for at in positions if self.tape.operations[at].name in _PRODUCTS and not self._tensors({at})}

        own = products(at for at in branch if not any(at in call.operations for call in calls))
        around = [call for call in self.calls if own and all(at in call.operations for at in own)]
        return [call.module for call in around[:1] if products(call.operations) <= branch]

    def _ends(self, calls: list[_Call], branch: set[int], result: Slot) -> list[BlockEnd]:
        """Walk back from the branch's result to the nearest results of its modules."""
        givers = {x: (call.module, n) for call in calls for n, x in enumerate(call.results) if isinstance(x, Slot)}
        ends, waiting = [], [result]
        for slot in waiting:
            if slot in givers and self.maker[slot] in branch:
                shape = self.tape.shapes[slot.number]
                dims = [dim for dim, size in enumerate(shape[:-1]) if size == self.example.size]
                dim = self.example.batch_dim if self.example.batch_dim in dims else next(iter(dims), None)
                ends.append(BlockEnd(*givers[slot], dim, len(shape)))
            elif self.maker[slot] in branch:
                waiting += [x for x in dict.fromkeys(self.tape.operations[self.maker[slot]].reads) if x not in waiting]
        return ends

    def _readers(self, slot: Slot) -> set[int]:
        return self.live.intersection(self.tape.readers[slot])

    def _exclusive(self, operand: Slot, position: int) -> set[int]:
        """Return the operations that nothing would need if the sum at `position` left out this operand."""
        found, waiting = set[int](), [-self.maker[operand]]
        while waiting:
            at = -heapq.heappop(waiting)  # the latest first, so that all of its readers are decided
            operation = self.tape.operations[at]
            needed = (self._readers(x) - found - {position if x == operand else -1} for x in operation.writes)
            if at not in found and not any(needed):
                found.add(at)
                for slot in operation.reads:
                    heapq.heappush(waiting, -self.maker[slot])
        return found

    def _sources(self, positions: set[int]) -> set[Slot]:
        return {x for at in positions for x in self.tape.operations[at].reads if self.maker[x] not in positions}

    def _tensors(self, positions: set[int]) -> set[Tensor]:
        leaves = (x for at in positions for x in self.tape.operations[at].leaves if isinstance(x, Tensor))
        return {x for x in leaves if x in self.keys}

    def _weights(self, positions: set[int]) -> int:
        return sum(map(_is_weight, self._tensors(positions)))

    def _outermost_calls(self, branch: set[int]) -> list[_Call]:
        """Return the calls of the outermost modules that work only for this branch, in all their calls."""
        made = {slot for at in branch for slot in self.tape.operations[at].writes}
        first, last, mine, counts = min(branch), max(branch), [], Counter(call.module for call in self.calls)
        for call in self.calls:
            if call.operations.start <= last + 1 and call.operations.stop >= first:
                gives = any(x in made for x in call.results if isinstance(x, Slot))
                if gives and self.live.intersection(call.operations) <= branch:
                    mine.append(call)
        names = {name for name, count in Counter(call.module for call in mine).items() if count == counts[name]}
        inside = tuple(f"{name}." for name in names)
        return [call for call in mine if call.module in names and not call.module.startswith(inside)]

    def _results(self, call: _Call, branch: set[int]) -> list[str]:
        """Say what replaces each result of a removed module: BRANCH, NONE, an argument's name, or "" if nothing can."""
        words = []
        for x in call.results:
            if isinstance(x, Slot) and self.maker[x] in branch:
                words.append(BRANCH)
            elif x is None or (isinstance(x, Slot) and self.maker[x] in call.operations):
                words.append(NONE)  # such as attention weights, which nothing read
            else:
                handed_back = (
                    name for name, y in call.arguments.items() if x is y or (type(x) is type(y) is Slot and x == y)
                )
                words.append(next(handed_back, ""))
        return words

    def _caches(self, call: _Call) -> bool:
        """Return whether the module is a self-attention with a key-value cache. Cross-attention reads two sequences."""
        given = {x for x in call.arguments.values() if isinstance(x, Slot) and x in self.learned}
        attends = any(self.tape.operations[at].name in _ATTENTION for at in call.operations)
        sequences = sum(len(self.tape.shapes[x.number]) == 3 for x in given)
        return attends and sequences == 1 and cache_index(self.model.get_submodule(call.module)) is not None

    def _name(self, inside: tuple[str, ...], read: set[Tensor]) -> str:
        """Return the innermost module that holds all the weights that the branch reads."""
        owners = [self.keys[x].rpartition(".")[0] for x in read if _is_weight(x)]
        owners = [next((path[:-1] for path in inside if f"{owner}.".startswith(path)), owner) for owner in owners]
        steps = zip(*(owner.split(".") for owner in owners), strict=False)
        return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, steps))


def _is_weight(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1
