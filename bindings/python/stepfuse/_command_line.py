"""What the commands that are written in Python share."""

import errno
import io
import os
import shutil
import signal
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(Exception):
    """Bad input from the user. The command prints the message, with no traceback, and exits."""


def _stop(number: int, _: object) -> NoReturn:
    """Exits by an exception, so that temporary files are removed, and ignores further signals."""
    for each in _STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


@contextmanager
def reporting_errors(command: str) -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character.
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    try:
        yield
    except InputError as error:
        sys.exit(f"{command}: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"{command}: {where}{error.strerror or error}")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def row(label: str, text: str) -> str:
    """A line of a report."""
    return f"{label:<12}{text}"


def require_packages(*names: str, extra: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise InputError(
            f"needs {', '.join(missing)}: run `pip install {' '.join(missing)}`, "
            f"or install stepfuse[{extra}]"
        )


@contextmanager
def replacing(
    output: Path, inputs: Iterable[Path], kind: str, is_of_kind: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `output` if the block succeeds.

    Only an empty file, or one of the kind that the command writes, is replaced.
    """

    def check() -> None:
        if not output.exists():
            return
        if not output.is_file():
            raise InputError(f"--output {output} is not a regular file")
        if any(path.exists() and output.samefile(path) for path in inputs):
            raise InputError(f"--output {output} would overwrite an input")
        if output.stat().st_size > 0 and not is_of_kind(output):
            raise InputError(
                f"--output {output} would overwrite a file that is not {kind}; choose another name"
            )
        if not output.stat().st_mode & stat.S_IWUSR:
            raise InputError(f"--output {output} is read-only")

    check()
    target = Path(os.path.realpath(output))
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f"{target.name[:50]}.partial-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise InputError(f"--output {output}: {error.strerror}") from error
            raise
        check()  # The output may have been created while the block ran.
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
