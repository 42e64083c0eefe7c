"""Loads a model's tokenizer from its files, within limits, and gives it an identity."""

import json
import struct
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stepfuse._command_line import InputError
from stepfuse._text_file import read_chunks
from stepfuse.prepare._errors import RecordError, located
from stepfuse.prepare._json import within_depth
from stepfuse.prepare._token_file import TokenizerIdentity

MAX_SETTINGS_BYTES = 4 << 20
MAX_VOCABULARY_BYTES = 64 << 20

_IDENTIFYING_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_VOCABULARY_FILES = (*_IDENTIFYING_FILES, "merges.txt")
_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def load_tokenizer(model: str) -> tuple[Any, TokenizerIdentity]:
    folder = Path(model) if Path(model).is_dir() else _download(model)
    identifying = [folder / name for name in _IDENTIFYING_FILES if (folder / name).is_file()]
    if not identifying:
        raise InputError(f"--model {model} has no tokenizer files, such as tokenizer.json")
    vocabulary_checksum = 0
    # transformers gets checked copies: it has no limits, refuses a byte-order mark in JSON and
    # renders one in a template, and does not say which file is broken.
    with TemporaryDirectory() as scratch:
        for pattern in (*_SETTINGS_FILES, *_VOCABULARY_FILES):
            limit = MAX_VOCABULARY_BYTES if pattern in _VOCABULARY_FILES else MAX_SETTINGS_BYTES
            for path in folder.glob(pattern):
                with located(str(path)):
                    value = _copy(path, Path(scratch, path.relative_to(folder)), limit)
                    if pattern == "tokenizer.json":
                        vocabulary_checksum = _vocabulary_checksum(value)
                    del value
        try:
            pretrained = _load(Path(scratch))
        except Exception as error:  # The tokenizers library raises Exception itself.
            cause = str(error).replace(scratch, model)
            raise InputError(f"--model {model}: cannot load its tokenizer: {cause}") from error
    file_checksum = zlib.crc32(identifying[0].read_bytes())
    return pretrained, TokenizerIdentity(file_checksum, vocabulary_checksum)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*_SETTINGS_FILES, *_VOCABULARY_FILES]))
    except Exception as error:  # Any of the HTTP client's own errors.
        raise InputError(
            f"--model {name}: is not a folder, and cannot be had from the Hugging Face hub: {error}"
        ) from error


def _copy(path: Path, copy: Path, limit: int) -> Any:
    """Returns the value of a JSON file."""
    too_large = RecordError(f"this file may have at most {limit >> 20} MiB")
    if not path.is_file():
        raise RecordError("is not a regular file")
    if path.stat().st_size > limit:
        raise too_large
    copy.parent.mkdir(exist_ok=True)
    if path.suffix == ".model":
        copy.symlink_to(path.absolute())
        return None
    with copy.open("w", encoding="utf-8") as file:
        for chunk in read_chunks(path):
            file.write(chunk)
            if file.tell() > limit:  # Once unzipped.
                raise too_large
    if path.suffix != ".json":
        return None
    try:
        value = within_depth(lambda: json.loads(copy.read_text(encoding="utf-8")))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: invalid JSON: {error.msg}") from error
    except ValueError as error:
        raise RecordError(f"invalid JSON: {error}") from error
    if not isinstance(value, dict):
        raise RecordError("expected a JSON object")
    return value


def _vocabulary_checksum(tokenizer: Any) -> int:
    """As docs/token-files.md defines it."""
    try:
        vocabulary = tokenizer["model"]["vocab"]
        if isinstance(vocabulary, list):
            tokens = {number: token.encode() for number, (token, _) in enumerate(vocabulary)}
        else:
            tokens = dict(sorted((number, token.encode()) for token, number in vocabulary.items()))
        for added in tokenizer.get("added_tokens") or []:
            tokens[added["id"]] = added["content"].encode()
        checksum = 0
        for number, token in sorted(tokens.items()):
            checksum = zlib.crc32(struct.pack("<II", number, len(token)) + token, checksum)
    except (AttributeError, KeyError, TypeError, ValueError, struct.error) as error:
        raise RecordError('its "vocab" or "added_tokens" is missing or malformed') from error
    return checksum


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not (folder / "tokenizer.json").exists():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # The class that the config names would rebuild the tokenizer, and may get it wrong.
    pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
    _fill_special_tokens(pretrained, folder)
    return pretrained


def _fill_special_tokens(pretrained: Any, folder: Path) -> None:
    """A config may leave any of them to its class, as GPT-2's does. A null says there is none."""
    from transformers import AutoTokenizer

    left_out = [
        key
        for key in pretrained.SPECIAL_TOKENS_ATTRIBUTES
        if getattr(pretrained, key) is None and key not in pretrained.init_kwargs
    ]
    rendered = [key for key in left_out if key in str(pretrained.chat_template)]
    # Loading the class takes time, so tokens that nothing would use are not worth it.
    if not rendered and not {"bos_token", "eos_token"}.intersection(left_out):
        return
    try:
        named = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # Such as a class of the model's own, which is never run.
        if rendered or "eos_token" in left_out:
            raise
        return
    vocabulary = pretrained.get_vocab()
    for key in left_out:
        if (token := getattr(named, key)) in vocabulary:
            pretrained.add_special_tokens({key: token})
        elif token is not None and key in rendered:
            raise RecordError(
                f"the chat template's {key} would be {token}, which tokenizer.json lacks; "
                f'set "{key}" in tokenizer_config.json'
            )
