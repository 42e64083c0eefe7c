"""Checks a model's tokenizer files, takes their checksums, and loads the tokenizer."""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

from stepfuse._command_line import InputError
from stepfuse._hub import model_folder
from stepfuse._text_file import check_is_text
from stepfuse.prepare._errors import RecordError, located
from stepfuse.prepare._json import decode
from stepfuse.prepare._token_file import TokenizerIdentity

MAX_SETTINGS_BYTES = 4 << 20
MAX_VOCABULARY_BYTES = 64 << 20

_IDENTIFYING_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_VOCABULARY_FILES = (*_IDENTIFYING_FILES, "merges.txt")
# Without tokenizer.json, transformers takes one of these in place of the files above.
_PREFERRED_FILES = ("tekken.json", "tiktoken.model")
_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def load_tokenizer(model: str) -> tuple[Any, TokenizerIdentity]:
    folder = model_folder(model, [*_SETTINGS_FILES, *_VOCABULARY_FILES])
    identifying = [folder / name for name in _IDENTIFYING_FILES if (folder / name).is_file()]
    if not identifying:
        raise InputError(f"--model {model} has no tokenizer files, such as tokenizer.json")
    for name in _PREFERRED_FILES:
        if identifying[0].name != "tokenizer.json" and (folder / name).exists():
            raise InputError(
                f"--model {model} has {name} beside {identifying[0].name}, and no tokenizer.json "
                f"to settle which is its vocabulary; add that file, or remove {name}"
            )
    vocabulary_checksum = 0
    for pattern in (*_SETTINGS_FILES, *_VOCABULARY_FILES):
        limit = MAX_VOCABULARY_BYTES if pattern in _VOCABULARY_FILES else MAX_SETTINGS_BYTES
        for path in folder.glob(pattern):
            with located(str(path)):
                if pattern == "tokenizer.json":
                    vocabulary_checksum = _vocabulary_checksum(_check_file(path, limit))
                else:
                    _check_file(path, limit)
    try:
        pretrained = _load(folder)
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise InputError(f"--model {model}: cannot load its tokenizer: {error}") from error
    file_checksum = zlib.crc32(identifying[0].read_bytes())
    return pretrained, TokenizerIdentity(file_checksum, vocabulary_checksum)


def _check_file(path: Path, limit: int) -> Any:
    """transformers has no limits, and does not name a broken file. Returns a JSON file's value."""
    if not path.is_file():
        raise RecordError("is not a regular file")
    if path.stat().st_size > limit:
        raise RecordError(f"this file may have at most {limit >> 20} MiB")
    if path.suffix == ".model":
        return None
    text = path.read_text(encoding="utf-8", errors="surrogateescape")
    if text.startswith("\ufeff"):  # transformers refuses it in JSON, and renders it in a template.
        raise RecordError("starts with a byte-order mark; save it as UTF-8 without one")
    check_is_text(text, path)
    if path.suffix != ".json":
        return None
    try:
        value = decode(text, json.JSONDecoder())
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: invalid JSON: {error.msg}") from error
    if not isinstance(value, dict):
        raise RecordError("expected a JSON object")
    if "fast_tokenizer_files" in value and path.name == "tokenizer_config.json":
        raise RecordError(
            'its "fast_tokenizer_files" would replace tokenizer.json; remove that key'
        )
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
    """Takes those that the config omits, as GPT-2's does, from its tokenizer class's defaults."""
    from transformers import AutoTokenizer

    left_out = [
        key
        for key in pretrained.SPECIAL_TOKENS_ATTRIBUTES
        if getattr(pretrained, key) is None and key not in pretrained.init_kwargs
    ]
    rendered = [key for key in left_out if key in str(pretrained.chat_template)]
    # Loading the class is slow, so it is done only for a token that will be used.
    if not rendered and not {"bos_token", "eos_token"}.intersection(left_out):
        return
    try:
        named = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The class may be remote code, which is never run.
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
