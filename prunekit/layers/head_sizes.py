"""Free a block whose code takes the width of its heads from its input, as in `reshape(B, N, C)` and `C // heads`.

Its methods are compiled again, so that each use of a tensor's length first looks for an attribute. The analysis finds
the uses that mean the heads, and a prune sets those attributes. Until then the block keeps its class.
"""

import ast
import linecache
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..errors import PruneError
from ..runtime import own_methods

PERMIT = "_prunekit_adapted"  # pk.adapt sets it
PREFIX = "freed_"  # of each attribute, followed by the method, the variable and the number of its use there
LOOKUP = "_freed_length"
_PARTS = ("co_code", "co_names", "co_consts", "co_varnames")
_SIGNS = ("head", "softmax", "attention")


class Use(NamedTuple):
    variable: str
    is_divided: bool  # by a number of heads


def can_be_freed(module: nn.Module) -> bool:
    kind: Any = type(module)
    if kind.__module__.startswith(("torch.", "prunekit.")) or next(module.children(), None) is None:
        return False
    names = [*vars(module), *(name for method in own_methods(kind).values() for name in method.__code__.co_names)]
    return any(sign in name.lower() for name in names for sign in _SIGNS) and bool(freed_class(kind)._freed_uses)


def free_blocks(model: nn.Module) -> None:
    """Those that pk.adapt has seen. There is no undo, so call it inside a sandbox."""
    for module in model.modules():
        if getattr(module, PERMIT, False):
            kind: Any = type(module)
            module.__class__ = freed_class(kind)


def barred_lengths(module: Any, reached: Container[str]) -> list[str]:
    """The uses that must not be freed, since code which did not run would go on taking that width from the input."""
    missed = [use for name, use in module._freed_uses.items() if name not in reached]
    is_all, variables = any(use.is_divided for use in missed), {use.variable for use in missed}
    return [name for name, use in module._freed_uses.items() if is_all or use.variable in variables]


def is_freed_length(module: Any, name: str) -> bool:
    """Whether the block has such a use of a length."""
    kind: Any = type(module)
    return name.startswith(PREFIX) and isinstance(module, nn.Module) and name in freed_class(kind)._freed_uses


@cache
def freed_class(kind: type) -> Any:
    """A subclass under the same name, which computes the same until one of its attributes is set."""
    if "_freed_uses" in vars(kind):
        return kind
    methods, uses = {}, dict[str, Use]()
    for name, method in own_methods(kind).items():
        if not name.startswith("__") and (found := _rewritten(method)):
            methods[name] = found[0]
            uses |= found[1]

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _new, (kind, sorted(uses.keys() & vars(self).keys())), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members = {"_freed_uses": uses, LOOKUP: _lookup, "__reduce_ex__": reduce}
    return type(kind)(kind.__name__, (kind,), {**methods, **names, **members})


def _new(kind: type, used: list[str]) -> Any:
    if missing := [name for name in used if name not in freed_class(kind)._freed_uses]:
        raise PruneError(
            f"This {kind.__name__} was pruned after pk.adapt, and its source no longer has the use `{missing[0]}`. "
            "Load it with the source that it was pruned with."
        )
    return object.__new__(freed_class(kind))


def _lookup(self: nn.Module, name: str, length: Any) -> Any:
    return getattr(self, name) if name in self.__dict__ else length


def _rewritten(method: FunctionType) -> tuple[FunctionType, dict[str, Use]] | None:
    code = method.__code__
    if not code.co_argcount or not {"shape", "size"} & set(code.co_names):
        return None
    if not (tree := _source_of(method)):
        return None
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    starts = {(x.decorator_list[0] if x.decorator_list else x).lineno: x for x in definitions}
    definition = starts.get(code.co_firstlineno)
    if definition is None:
        return None
    rewriter = _Rewriter(definition, code.co_varnames[0])
    definition.body = list(map(rewriter.visit, definition.body))
    new = _code_like(code, compile(ast.fix_missing_locations(tree), code.co_filename, "exec", dont_inherit=True))
    if not rewriter.uses or new is None or new.co_freevars != code.co_freevars:
        return None
    function = FunctionType(new, method.__globals__, method.__name__, method.__defaults__, method.__closure__)
    function.__kwdefaults__, function.__annotations__ = method.__kwdefaults__, method.__annotations__
    return function, rewriter.uses


def _source_of(method: FunctionType) -> ast.Module | None:
    """None if there is none, or it was edited after it was imported."""
    code = method.__code__
    with suppress(SyntaxError):  # a notebook cell with a magic
        file = ast.parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
        # A notebook compiles each statement by itself, which can give other instructions.
        for tree in (file, ast.Module([x for x in file.body if x.lineno <= code.co_firstlineno][-1:], [])):
            found = _code_like(code, compile(tree, code.co_filename, "exec", dont_inherit=True))
            if found and all(getattr(found, part) == getattr(code, part) for part in _PARTS):
                return tree
    return None


def _code_like(code: CodeType, outer: CodeType) -> CodeType | None:
    def inside(holder: CodeType) -> Iterator[CodeType]:
        for constant in holder.co_consts:
            if isinstance(constant, CodeType):
                yield from (constant, *inside(constant))

    return next(
        (x for x in inside(outer) if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)), None
    )


def _reads_shape(node: ast.AST) -> bool:
    """As `x.shape`, `x.shape[-1]`, `x.size()` and `x.size(2)` do."""
    if isinstance(node, ast.Subscript):
        return _reads_shape(node.value)
    reader, name = (node.func, "size") if isinstance(node, ast.Call) else (node, "shape")
    return isinstance(reader, ast.Attribute) and reader.attr == name


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef, owner: str) -> None:
        self.method, self.owner, self.uses, self.counts = definition.name, owner, dict[str, Use](), Counter[str]()
        assignments = [node for node in ast.walk(definition) if isinstance(node, ast.Assign)]
        values = [(x.targets[0], getattr(x.value, "elts", [x.value])) for x in assignments]
        targets = [target for target, parts in values if any(map(_reads_shape, parts))]
        quotients = [x for x in ast.walk(definition) if isinstance(x, ast.BinOp) and isinstance(x.right, ast.Attribute)]
        self.divided = {
            x.left for x in quotients if "head" in ast.unparse(x.right).lower() and not isinstance(x.op, ast.Mult)
        }
        self.lengths = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}

    def visit(self, node: Any) -> Any:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return node
        if isinstance(node, ast.Name) and node.id in self.lengths - {self.owner}:
            word = node.id
        elif _reads_shape(node) and not isinstance(node, ast.Attribute):
            word = "shape"
        else:
            return self.generic_visit(node)
        self.counts[word] += 1
        name = f"{PREFIX}{self.method}_{word}_{self.counts[word]}"
        self.uses[name] = Use(word, node in self.divided)
        lookup = ast.Attribute(ast.Name(self.owner, ast.Load()), LOOKUP, ast.Load())
        return ast.copy_location(ast.Call(lookup, [ast.Constant(name), node], []), node)
