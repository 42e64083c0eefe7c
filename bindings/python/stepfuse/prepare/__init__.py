"""stepfuse-prepare: turns text and chats into a token file for stepfuse-train."""

from stepfuse.prepare._cli import main, prepare
from stepfuse.prepare._options import Options, add_data_flags

__all__ = ["Options", "add_data_flags", "main", "prepare"]
