"""Lets a user's attention lose heads although its code takes their width from its input, as in `C // heads`.

The block's methods are recompiled so that each use of a tensor's size can be overridden by an attribute: the second `C`
in `forward` becomes `self.freed_forward_C_2` if that is set, and stays `C` otherwise. The analysis traces the rewritten
class to find the uses that mean the heads' width. A prune then sets those attributes, and only then does the block
change its class for good.
"""

import ast
import linecache
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..errors import PruneError
from ..runtime import own_methods
from ..runtime.reading import nested_code

PERMIT = "_prunekit_adapted"  # the attribute with which pk.adapt marks a block
LOOKUP = "_prunekit_size"  # the method that rewritten code calls at each use of a size
_PREFIX = "freed_"  # starts the name of each override, which state dicts store
_CODE_FIELDS = ("co_code", "co_names", "co_consts", "co_varnames")
_ATTENTION_WORDS = ("head", "softmax", "attention")


class _Use(NamedTuple):
    """One place where a method uses a tensor's size."""

    variable: str
    is_divided: bool  # by a number of heads


def can_be_freed(module: nn.Module) -> bool:
    """Whether the module looks like a user's attention, and has a use of a size that can be overridden."""
    kind: Any = type(module)
    if kind.__module__.startswith(("torch.", "prunekit.")) or next(module.children(), None) is None:
        return False
    names = [*vars(module), *(name for method in own_methods(kind).values() for name in method.__code__.co_names)]
    return any(word in name.lower() for name in names for word in _ATTENTION_WORDS) and bool(_uses(kind))


def free_blocks(model: nn.Module) -> None:
    """Give each block that pk.adapt marked its rewritten class. There is no undo, so call this inside a sandbox."""
    for module in model.modules():
        if getattr(module, PERMIT, False):
            kind: Any = type(module)
            module.__class__ = freed_class(kind)


def barred_lengths(module: nn.Module, reached: Container[str]) -> list[str]:
    """List the overrides that must stay unset, since code that did not run would still take its size from the input."""
    uses = _uses(type(module))
    missed = [use for name, use in uses.items() if name not in reached]
    bars_all, variables = any(use.is_divided for use in missed), {use.variable for use in missed}
    return [name for name, use in uses.items() if bars_all or use.variable in variables]


def is_freed_length(module: Any, name: str) -> bool:
    """Whether an attribute of this name overrides a use of a size in the module's code."""
    return name.startswith(_PREFIX) and isinstance(module, nn.Module) and name in _uses(type(module))


@cache
def freed_class(kind: type) -> Any:
    """Return a subclass of the same name with rewritten methods. It computes the same until an override is set."""
    if "_prunekit_uses" in vars(kind):
        return kind
    methods, uses = {}, dict[str, _Use]()
    for name, method in own_methods(kind).items():
        if not name.startswith("__") and (found := _rewritten(method)):
            methods[name] = found[0]
            uses |= found[1]

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _new, (kind, sorted(uses.keys() & vars(self).keys())), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members = {"_prunekit_uses": uses, LOOKUP: _lookup, "__reduce_ex__": reduce}
    return type(kind)(kind.__name__, (kind,), {**methods, **names, **members})


def _uses(kind: type) -> dict[str, _Use]:
    """Return the uses of sizes in a class's methods, each under the name of its override."""
    return freed_class(kind)._prunekit_uses


def _new(kind: type, overrides: list[str]) -> Any:
    """Unpickle a rewritten block. A pickle cannot name its class, which no module holds, and names this instead."""
    if missing := [name for name in overrides if name not in _uses(kind)]:
        raise PruneError(
            f"This {kind.__name__} was pruned after pk.adapt, and its source no longer has the use `{missing[0]}`. "
            "Load it with the source that it was pruned with."
        )
    return object.__new__(freed_class(kind))


def _lookup(self: nn.Module, name: str, size: Any) -> Any:
    return getattr(self, name) if name in self.__dict__ else size


def _rewritten(method: FunctionType) -> tuple[FunctionType, dict[str, _Use]] | None:
    """Return the recompiled method and its uses of sizes, or None if it has no such use or no source."""
    code = method.__code__
    if not code.co_argcount or not {"shape", "size"} & set(code.co_names) or not (tree := _source_of(method)):
        return None
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    by_first_line = {(x.decorator_list[0] if x.decorator_list else x).lineno: x for x in definitions}
    if not (definition := by_first_line.get(code.co_firstlineno)):
        return None
    rewriter = _Rewriter(definition, code.co_varnames[0])
    definition.body = list(map(rewriter.visit, definition.body))
    new = _recompiled(code, ast.fix_missing_locations(tree))
    if not rewriter.uses or new is None or new.co_freevars != code.co_freevars:
        return None
    function = FunctionType(new, method.__globals__, method.__name__, method.__defaults__, method.__closure__)
    function.__kwdefaults__, function.__annotations__ = method.__kwdefaults__, method.__annotations__
    return function, rewriter.uses


def _source_of(method: FunctionType) -> ast.Module | None:
    """Parse the source that defines a method. Returns None if there is none, or it was edited after its import."""
    code = method.__code__
    with suppress(SyntaxError):  # a notebook cell with a magic
        file = ast.parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
        # A notebook compiles each statement by itself, which can give other instructions.
        for tree in (file, ast.Module([x for x in file.body if x.lineno <= code.co_firstlineno][-1:], [])):
            found = _recompiled(code, tree)
            if found and all(getattr(found, field) == getattr(code, field) for field in _CODE_FIELDS):
                return tree
    return None


def _recompiled(code: CodeType, tree: ast.Module) -> CodeType | None:
    """Compile the tree, and return the function in it that has this code's name and first line."""
    functions = nested_code(compile(tree, code.co_filename, "exec", dont_inherit=True))
    return next((x for x in functions if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)), None)


def _reads_shape(node: ast.AST) -> bool:
    """Whether the expression is one like `x.shape`, `x.shape[-1]`, `x.size()` or `x.size(2)`."""
    if isinstance(node, ast.Subscript):
        return _reads_shape(node.value)
    reader, name = (node.func, "size") if isinstance(node, ast.Call) else (node, "shape")
    return isinstance(reader, ast.Attribute) and reader.attr == name


class _Rewriter(ast.NodeTransformer):
    """Wraps each read of a shape in one method, and of a variable that was assigned one, in a call of `LOOKUP`."""

    def __init__(self, definition: ast.FunctionDef, self_name: str) -> None:
        self.method, self.self_name = definition.name, self_name
        self.uses, self.counts = dict[str, _Use](), Counter[str]()
        self.size_variables, self.divided = set[str](), set[ast.AST]()
        for node in ast.walk(definition):
            match node:
                case ast.Assign([target, *_], value) if any(map(_reads_shape, getattr(value, "elts", [value]))):
                    self.size_variables |= {x.id for x in ast.walk(target) if isinstance(x, ast.Name)} - {self_name}
                case ast.BinOp(left, op, ast.Attribute() as right) if not isinstance(op, ast.Mult):
                    if "head" in ast.unparse(right).lower():
                        self.divided.add(left)

    def visit(self, node: Any) -> Any:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return node
        if isinstance(node, ast.Name) and node.id in self.size_variables:
            variable = node.id
        elif _reads_shape(node) and not isinstance(node, ast.Attribute):
            variable = "shape"
        else:
            return self.generic_visit(node)
        self.counts[variable] += 1
        name = f"{_PREFIX}{self.method}_{variable}_{self.counts[variable]}"
        self.uses[name] = _Use(variable, node in self.divided)
        lookup = ast.Attribute(ast.Name(self.self_name, ast.Load()), LOOKUP, ast.Load())
        return ast.copy_location(ast.Call(lookup, [ast.Constant(name), node], []), node)
