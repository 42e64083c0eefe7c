"""stepfuse-prepare: turns text and chats into a token file for stepfuse-train."""

from stepfuse.prepare._cli import main, prepare, prepare_apart
from stepfuse.prepare._files import format_of, input_files
from stepfuse.prepare._options import Options, add_data_flags
from stepfuse.prepare._report import Event
from stepfuse.prepare._result import Result

__all__ = [
    "Event",
    "Options",
    "Result",
    "add_data_flags",
    "format_of",
    "input_files",
    "main",
    "prepare",
    "prepare_apart",
]
