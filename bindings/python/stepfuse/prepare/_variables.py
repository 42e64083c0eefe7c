"""The variables that a chat template takes from its caller, and the values that they may have."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jinja2 import Environment, TemplateError, meta, nodes

from stepfuse.prepare._errors import RecordError, quoted

# transformers' own tag, which has the scope of a `with`.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_TRUTH_TESTS = ("true", "false", "boolean", "defined", "undefined", "none")


class Variables:
    """`reserved` has the names that a caller cannot give to the templates."""

    def __init__(self, sources: Iterable[str], reserved: Collection[str]) -> None:
        environment = Environment(extensions=["jinja2.ext.loopcontrols"])
        self._names: set[str] = set()
        self._with_values: set[str] = set()
        for source in sources:
            try:
                tree = environment.parse(_GENERATION_TAG.sub(r"\1with", source))
                undeclared = meta.find_undeclared_variables(tree)
            except (TemplateError, RecursionError) as error:
                raise RecordError(f"the chat template failed: {error}") from error
            # Jinja also counts a name that is set in a branch, even if it is only read after that.
            self._names |= undeclared.intersection(_read_unset([tree], set()))
            self._with_values.update(_read_for_value(tree))
        self._names.difference_update(reserved)

    def check(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            if name not in self._names:
                known = ", ".join(map(quoted, sorted(self._names))) or "no variable"
                raise RecordError(f"the chat template has no {quoted(name)}; it takes {known}")
            # To a template the string "false" is true, and 0 is not `false`.
            spells_truth = isinstance(value, str) and value.strip().lower() in ("true", "false")
            if spells_truth or not (name in self._with_values or isinstance(value, bool)):
                raise RecordError(
                    f"{quoted(name)} must be true or false, with no quotes, not {quoted(value)}"
                )


def _read_unset(body: Iterable[nodes.Node], assigned: set[str]) -> Iterator[str]:
    """The names that may be read before they are set. Those sure to be set go into `assigned`."""
    for node in body:
        if isinstance(node, nodes.Name):
            if node.ctx != "load":
                assigned.add(node.name)
            elif node.name not in assigned:
                yield node.name
        elif isinstance(node, nodes.Assign | nodes.AssignBlock):
            yield from _read_unset(node.iter_child_nodes(exclude=("target",)), set(assigned))
            yield from _read_unset([node.target], assigned)
        elif isinstance(node, nodes.If):
            branches = [[each.test, *each.body] for each in (node, *node.elif_)] + [node.else_]
            outcomes = [set(assigned) for _ in branches]
            for branch, outcome in zip(branches, outcomes, strict=True):
                yield from _read_unset(branch, outcome)
            assigned |= set.intersection(*outcomes)
        else:  # What a loop or a macro sets stays inside it.
            yield from _read_unset(node.iter_child_nodes(), set(assigned))


def _read_for_value(node: nodes.Node, is_condition: bool = False) -> Iterator[str]:
    """The names of which more matters than whether they are true."""
    if isinstance(node, nodes.Name) and node.ctx == "load" and not is_condition:
        yield node.name
    for child in node.iter_child_nodes():
        if isinstance(node, nodes.If | nodes.CondExpr):
            is_tested = child is node.test
        elif isinstance(node, nodes.Test):
            is_tested = node.name in _TRUTH_TESTS
        elif isinstance(node, nodes.Compare):
            is_tested = all(_is_boolean(operand.expr) for operand in node.ops)
        elif isinstance(node, nodes.Filter):
            is_tested = node.name == "default" and any(map(_is_boolean, node.args[:1]))
        else:
            passes_on = is_condition and isinstance(node, nodes.And | nodes.Or)
            is_tested = passes_on or isinstance(node, nodes.Not)
        yield from _read_for_value(child, is_tested)


def _is_boolean(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and isinstance(node.value, bool)
