"""Finding the comment that belongs to a declaration, in a header's text."""

import re
from collections.abc import Iterable

_COMMENT = r"/\*(?:(?!\*/)[\s\S])*\*/"
# A field's comment stands above it or follows it on its line.
_FIELD = re.compile(rf"({_COMMENT})?\s*[\w*]+ (\w+)(?:\[\w+\])?; *({_COMMENT})?")


def opening(text: str) -> str:
    found = re.match(_COMMENT, text)
    return _prose(found[0]) if found else ""


def declaration(text: str, name: str) -> re.Match[str] | None:
    """Of a macro, type or function. Its first group is any comment straight above it."""
    return re.search(rf"^(?:({_COMMENT})\n)?[#a-z][\w *]* {name}(?: \{{| \d|;|\()", text, re.M)


def above(text: str, name: str) -> str:
    found = declaration(text, name)
    return _prose(found[1]) if found and found[1] else ""


def of_fields(text: str, struct: str) -> dict[str, str]:
    body = text.partition(f"typedef struct {struct} {{")[2].partition(f"}} {struct};")[0]
    return {name: _one_line(before or after) for before, name, after in _FIELD.findall(body)}


def of_constants(text: str, constants: Iterable[str]) -> dict[str, str]:
    found = dict(re.findall(rf"(STEPFUSE_\w+) =\s+-?\d+,? *({_COMMENT})", text))
    return {name: _one_line(found.get(name, "")) for name in constants}


def _prose(comment: str) -> str:
    """A comment's text, with its line breaks and indentation."""
    return re.sub(r"^ \* ?", "", " *" + comment[2:-2], flags=re.MULTILINE).rstrip()


def _one_line(comment: str) -> str:
    return " ".join(re.sub(r"\n *\*", " ", comment[2:-2]).split())
