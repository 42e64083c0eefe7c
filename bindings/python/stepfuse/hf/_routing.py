"""A copy of a forward method whose calls go through an object of ours.

Attention rotates through a module-level function, which no one model can replace, and the code
around that call differs in every family. So the method is compiled again from its own source, and
all else in it runs as it was written:

    self.child(x)      becomes   calls.child("child", x)
    function(...)      becomes   calls.rotate("function", function, ...)
"""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

from stepfuse.hf._probe import MismatchError

CALLS = "_stepfuse_calls"  # the name of the copy's further argument

Names = frozenset[str]


class Routed:
    """The copy, and what its source shows of the calls in it."""

    def __init__(self, forward: Callable[..., Any], children: Names, rotations: Names) -> None:
        self._origin = forward, children, rotations
        original = inspect.unwrap(forward)
        definition = _definition(original)
        router = _Router(definition.args.args[0].arg, children, rotations)
        # The children that are always called on the method's first input.
        self.on_input = router.always_on(definition)
        # The children whose result goes to a rotation and nowhere else.
        self.before_rotation = frozenset(router.only_rotated(definition))
        self.function = _rewrapped(forward, _compiled(router.visit(definition), original))

    def __reduce__(self) -> tuple[Any, ...]:
        return route, self._origin


@cache
def route(forward: Callable[..., Any], children: Names, rotations: Names) -> Routed:
    """All layers of a kind share one copy, so that torch.compile makes one graph for them."""
    return Routed(forward, children, rotations)


def _rewrapped(wrapper: Any, innermost: FunctionType) -> FunctionType:
    """A copy of each of the method's decorators, around the copy of the method."""
    if not hasattr(wrapper, "__wrapped__"):
        return innermost
    # This one only swaps the rotation for the hub's, and cannot be compiled in a checkpoint.
    if getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return _rewrapped(wrapper.__wrapped__, innermost)
    cells = getattr(wrapper, "__closure__", None) or ()
    holds = [cell.cell_contents is wrapper.__wrapped__ for cell in cells]
    if not any(holds):
        raise MismatchError("something else has wrapped its forward method")
    inner = CellType(_rewrapped(wrapper.__wrapped__, innermost))
    closure = tuple(inner if held else cell for cell, held in zip(cells, holds, strict=True))
    return _like(wrapper, wrapper.__code__, closure)


def _like(function: Any, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def _definition(function: Any) -> ast.FunctionDef:
    code = function.__code__
    if code.co_freevars:
        raise MismatchError("its forward method uses super() or another enclosing scope")
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError) as error:
        raise MismatchError("the source of its forward method cannot be read") from error
    if code in _all_code(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.FunctionDef)
                and min([node.lineno, *(each.lineno for each in node.decorator_list)])
                == code.co_firstlineno
            ):
                return node
    raise MismatchError("its forward method is not what its source file now holds")


def _compiled(definition: ast.FunctionDef, original: Any) -> FunctionType:
    """It has the original's globals, defaults and line numbers."""
    definition.args.kwonlyargs.append(ast.arg(CALLS))
    definition.args.kw_defaults.append(None)
    tree = ast.fix_missing_locations(ast.Module([definition], []))
    module = compile(tree, original.__code__.co_filename, "exec", dont_inherit=True)
    code = next(each for each in _all_code(module) if CALLS in each.co_varnames)
    names = (name for each in _all_code(code) for name in each.co_names)
    if any(name.startswith("__") and not name.endswith("__") for name in names):
        raise MismatchError("its forward method uses its class's private names")
    return _like(original, code, None)


def _uses(node: ast.AST, variable: str) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == variable]


def _is_variable(node: ast.AST, variable: str) -> bool:
    return isinstance(node, ast.Name) and node.id == variable


class _Router(ast.NodeTransformer):
    def __init__(self, owner: str, children: Names, rotations: Names) -> None:
        self._owner, self._children, self._rotations = owner, children, rotations

    def _child(self, node: ast.AST) -> tuple[str, ast.expr] | None:
        """Its name and input, if this is `self.child(x)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(self._owner), name), [x], []):
                if name in self._children and not isinstance(x, ast.Starred):
                    return name, x
        return None

    def _called_once(self, definition: ast.FunctionDef) -> set[str]:
        counts = Counter(found[0] for found in map(self._child, ast.walk(definition)) if found)
        return {name for name, times in counts.items() if times == 1}

    def always_on(self, definition: ast.FunctionDef) -> tuple[str, ...]:
        if len(definition.args.args) < 2:
            return ()
        x, once, names = definition.args.args[1].arg, self._called_once(definition), []
        optional = ast.IfExp | ast.BoolOp | ast.Lambda | ast.comprehension
        for statement in definition.body:
            nodes = list(ast.walk(statement))
            if isinstance(statement, ast.Assign) and not any(
                isinstance(n, optional) for n in nodes
            ):
                calls = filter(None, map(self._child, nodes))
                names += [name for name, given in calls if name in once and _is_variable(given, x)]
            if any(isinstance(use.ctx, ast.Store) for use in _uses(statement, x)):
                break
        return tuple(names)

    def only_rotated(self, definition: ast.FunctionDef) -> Iterator[str]:
        """Finds `q = self.child(x)`, perhaps transposed, and next `q, k = rotation(q, k, ...)`."""
        for index, statement in enumerate(definition.body):
            match statement:
                case ast.Assign([ast.Name(variable)], ast.Call(ast.Attribute(made, "transpose"))):
                    pass
                case ast.Assign([ast.Name(variable)], made):
                    pass
                case _:
                    continue
            users = [later for later in definition.body[index + 1 :] if _uses(later, variable)]
            found = self._child(made)
            is_single = found is not None and found[0] in self._called_once(definition)
            if found and is_single and users and self._rotates_in_place(users[0], variable):
                yield found[0]

    def _rotates_in_place(self, statement: ast.stmt, variable: str) -> bool:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Call(ast.Name(function), arguments)):
                return (
                    function in self._rotations
                    and len(_uses(statement, variable)) == 2
                    and any(_is_variable(target, variable) for target in targets)
                    and any(_is_variable(argument, variable) for argument in arguments[:2])
                )
        return False

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        arguments: list[ast.expr]
        if found := self._child(node):
            method, arguments = "child", [ast.Constant(found[0]), found[1]]
        elif isinstance(node.func, ast.Name) and node.func.id in self._rotations:
            method, arguments = "rotate", [ast.Constant(node.func.id), node.func, *node.args]
        else:
            return node
        function = ast.Attribute(ast.Name(CALLS, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, arguments, node.keywords), node)
