"""Finds or downloads the model, and reads the sizes on which choices depend."""

import json
from dataclasses import dataclass
from pathlib import Path

from stepfuse._command_line import InputError
from stepfuse._hub import model_folder

# What the trainer and the tokenizer read.
_FILES = (
    "config.json",
    "generation_config.json",
    "*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
# Other copies of the weights.
_UNWANTED = ("consolidated*", "*/*.safetensors")


@dataclass(frozen=True)
class Model:
    folder: Path
    hub_name: str | None
    width: int
    context: int

    @classmethod
    def open(cls, name: str) -> "Model":
        is_local = Path(name).is_dir()
        folder = model_folder(name, _FILES, _UNWANTED).absolute()
        path = folder / "config.json"
        if not path.is_file():
            inner = f"; its model is {Path(name, 'model')}" if (folder / "model").is_dir() else ""
            raise InputError(f"--model {name} has no config.json{inner}")
        try:
            config = json.loads(path.read_bytes())
            # The trainer names whatever a config lacks.
            sizes = [int(config.get(k) or 2048) for k in ("hidden_size", "max_position_embeddings")]
        except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a model's config: {error}") from error
        return cls(folder, None if is_local else name, *sizes)

    @property
    def name(self) -> str:
        return Path(self.hub_name or self.folder.resolve()).name

    def files(self) -> list[Path]:
        return sorted(
            {path for each in _FILES for path in self.folder.glob(each) if path.is_file()}
        )
