"""Picks the trainer's flags out of a command line."""

import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from stepfuse._command_line import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Values by flag, as in {"--lr": "1e-3", "--int8": "true"}.
Flags = dict[str, str]

# A flag's line in --help. A switch has no type.
_DECLARATION = re.compile(r"^  (--[\w-]+)(?: (?!Needs:)([^\s=]+))?", re.MULTILINE)


def split_flags(
    words: Sequence[str], trainer_help: str, own: Collection[str]
) -> tuple[Flags, list[str]]:
    """The trainer's flags, those of --config included, and the words that are left."""
    types = {name: kind for name, kind in _DECLARATION.findall(trainer_help) if name not in own}
    flags, rest = _split(words, types)
    if "--config" not in flags:
        return flags, rest
    from_file, own_from_file = _split(_words_of(Path(flags.pop("--config"))), types)
    if flags.keys() & {"--steps", "--epochs"}:
        from_file = {k: v for k, v in from_file.items() if k not in ("--steps", "--epochs")}
    return from_file | flags, own_from_file + rest


def as_words(flags: Flags) -> list[str]:
    return [f"{name}={value}" for name, value in flags.items()]


def is_on(flags: Flags, switch: str) -> bool:
    return flags.get(switch, "false").lower() not in ("false", "0", "no", "off")


def number(flags: Flags, name: str) -> float | None:
    """None also for a bad value, which the trainer will explain."""
    try:
        value = float(flags[name])
    except (KeyError, ValueError):
        return None
    return value if 0 <= value <= 1e18 else None


def _split(words: Sequence[str], types: dict[str, str]) -> tuple[Flags, list[str]]:
    flags: Flags = {}
    rest, waiting = [], list(words)
    while waiting:
        word = waiting.pop(0)
        name, equals, value = word.partition("=")
        if name not in types:
            rest.append(word)
        elif equals or not types[name]:
            flags[name] = value if equals else "true"
        elif not waiting or waiting[0].startswith("--"):
            raise InputError(f"{name} needs a value")
        else:
            flags[name] = waiting.pop(0)
            while types[name] == "LIST" and waiting and _continues_list(waiting[0]):
                flags[name] += "," + waiting.pop(0)
    return flags, rest


def _continues_list(word: str) -> bool:
    return not word.startswith("-") and not Path(word).exists()


def _words_of(path: Path) -> list[str]:
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    words = []
    for key, value in entries.items():
        name = "--" + key.replace("_", "-")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words.append(name if value is True else f"{name}={'false' if value is False else text}")
    return words
