"""Encodes streams and chat turns piece by piece, to the ids that inference would give."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from tokenizers import AddedToken, models, normalizers

from stepfuse._text_file import CHUNK_SIZE, chunked
from stepfuse.prepare._errors import RecordError
from stepfuse.prepare._token_file import Tokens

# Inside a special token's text, this noncharacter keeps it from being matched. The normalizer,
# which runs after that matching, removes it.
ESCAPE = "\ufdd0"
_IN_NO_VOCABULARY = "\ufdd1"

# More text can change the last few tokens of what came before it. This many are held back.
_UNSETTLED_TOKENS = 256
# An encoding that restarts in mid-text gets this many tokens to converge with the original.
_LEAD_IN_TOKENS = 16
_RESTARTS_TO_TRY = 256
_MAX_PENDING_CHARACTERS = 1 << 19


class SpecialTokenError(RecordError):
    """The tokenizer turns some text into a special token, and escaping cannot prevent it."""


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    """For a short array, this is several times as quick as NumPy's comparison."""
    return tokens[: len(prefix)].tobytes() == prefix.tobytes()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()).strip()


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        if not pretrained.is_fast:
            raise RecordError("its tokenizer needs a tokenizer.json")
        self.pretrained = pretrained
        self._backend = backend = pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])

        added = backend.get_added_tokens_decoder().items()
        # Normalized special tokens are matched after the escape is removed, which defeats it. If
        # the tokenizer has no normalizer of its own, they can as well be matched before.
        late = [token for _, token in added if token.special and token.normalized]
        self.may_force_special_tokens = bool(late and own)
        if late and not own:
            early = [AddedToken(**token.__getstate__() | {"normalized": False}) for token in late]
            backend.add_special_tokens(early)
        special = {number: token.content for number, token in added if token.special}
        if unknown := getattr(backend.model, "unk_token", None):
            special[backend.token_to_id(unknown)] = unknown
        self._unknown = unknown
        self._special_ids = frozenset(special)
        texts = sorted(special.values(), key=len, reverse=True)
        self.special_tokens = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self.longest_special_token = max(map(len, texts), default=0)
        self._writable: set[str] = set()
        # For the end of a prompt, which is nearly always the same.
        self.encode_header = lru_cache(maxsize=1)(self.encode_prefix)
        self._has_whole_words = isinstance(backend.model, models.WordLevel)

        if not (bare := self.encode("a")):
            raise RecordError("its tokenizer has no token for the letter a")
        whole = backend.encode("a").ids
        self._start: list[int] = whole[: whole.index(bare[0])]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encode(text).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def first_unwritable(self, text: str) -> int | None:
        """The position of a character that would vanish, or become the unknown token."""
        if self._writable.issuperset(text):
            return None
        for character in dict.fromkeys(text):
            if character not in self._writable:
                if not self._is_writable(character):
                    return text.index(character)
                self._writable.add(character)
        return None

    def _is_writable(self, character: str) -> bool:
        if character == ESCAPE or unicodedata.category(character) == "Cs":
            return False
        if self._has_whole_words:  # Then it is words that are unknown, which `_encode` finds.
            return True

        def between_letters(text: str) -> list[int] | None:
            try:
                return list(self._backend.encode(f"a{text}a", add_special_tokens=False).ids)
            except Exception:  # From a model with no unknown token.
                return None

        ids = between_letters(character)
        if ids is None or ids in (between_letters(""), between_letters(_IN_NO_VOCABULARY)):
            return False
        return self._backend.decoder is None or _folded(character) in _folded(self.decode(ids))

    def with_start(self, ids: list[int]) -> list[int]:
        """With the tokens that the tokenizer puts before a text, unless the text has them."""
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def missing_end(self, ids: list[int]) -> list[int]:
        end: int | None = self.pretrained.eos_token_id
        if end is None:
            raise RecordError("the tokenizer has no eos_token with which to end a text")
        return [] if ids[-1:] == [end] else [end]

    def encode_prefix(self, text: str, limit: int) -> Tokens:
        """All of the text's tokens, or a prefix of them that is longer than `limit`."""
        if len(text) <= CHUNK_SIZE:
            return np.array(self.encode(text), "<u4")
        parts, length = [np.empty(0, "<u4")], 0
        for ids in self.encode_stream(chunked(text)):
            parts.append(np.array(ids, "<u4"))
            length += len(ids)
            if length > limit:
                break
        return np.concatenate(parts)

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the joined chunks, a part at a time. No part is empty."""
        text, given = "", 0  # The first `given` tokens of `text` are already yielded.
        for chunk in chunks:
            if text:
                encoding = self._encode(text)
                ids = encoding.ids
                settled = len(ids) - _UNSETTLED_TOKENS
                if settled > given + _LEAD_IN_TOKENS:
                    start, _ = encoding.token_to_chars(settled - _LEAD_IN_TOKENS)
                    if restart := self._restart(text, start, ids[settled:]):
                        yield ids[given:settled]
                        text, given = restart
                if len(text) > _MAX_PENDING_CHARACTERS:
                    raise RecordError(
                        f"the tokenizer gives no place to divide {len(text):,} characters"
                    )
            text += chunk
        if last := self.encode(text)[given:]:
            yield last

    def _restart(self, text: str, start: int, ending: list[int]) -> tuple[str, int] | None:
        """A suffix of `text` whose tokens end in `ending`, and how many tokens precede `ending`."""
        for position in range(start, max(start - _RESTARTS_TO_TRY, 0), -1):
            ids = self.encode(text[position:])
            if ids[-len(ending) :] == ending:
                return text[position:], len(ids) - len(ending)
        return None

    def _encode(self, text: str) -> Any:
        """Raises if any text but a special token's own becomes that token."""
        try:
            encoding = self._backend.encode(text, add_special_tokens=False)
        except Exception as error:  # The tokenizers library raises Exception itself.
            raise RecordError(f"the tokenizer failed: {error}") from error
        count = sum(map(self._special_ids.__contains__, encoding.ids))
        if count and count > len(self.special_tokens.findall(text)):
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if self.is_special(token) and not self.special_tokens.search(text[start:end]):
                    is_unknown = self._backend.id_to_token(token) == self._unknown
                    raise (RecordError if is_unknown else SpecialTokenError)(
                        f"the tokenizer turns {text[start:end].replace(ESCAPE, '')[:40]!r} into "
                        f"the special token {self.decode([token])}; remove or replace that text"
                    )
        return encoding


class TurnEncoder:
    """Encodes one chat's turns, each as far as `limit` tokens or a little beyond.

    No token spans a special token, so the ids up to a prompt's last special token are cached, and
    a prompt that extends it is encoded only from there.
    """

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._prefix = ""  # The cached text, which ends with a special token.
        self._offset, self._ids = 0, np.empty(0, "<u4")  # Characters and ids before that token.

    def encode(self, prompt: str, reply: str) -> tuple[Tokens, Tokens]:
        """As in inference, the prompt is encoded alone, so no token merges it with the reply."""
        if not prompt.startswith(self._prefix):
            self._clear_cache()
        encode = self._tokenizer.encode_prefix
        lead = prompt[self._offset :]
        lead_ids = encode(lead, self._limit - len(self._ids))
        prompt_ids = np.concatenate([self._ids, lead_ids])
        room = self._limit - len(prompt_ids)
        if room < 0:
            return prompt_ids, prompt_ids[:0]
        *_, last = None, *self._tokenizer.special_tokens.finditer(prompt, self._offset)
        if last:
            ids = self._tokenizer.encode_header(prompt[last.start() :], self._limit)
            if self._tokenizer.is_special(ids[0]) and starts_with(lead_ids[-len(ids) :], ids):
                self._prefix, self._offset = prompt[: last.end()], last.start()
                self._ids, lead, lead_ids = prompt_ids[: -len(ids)], prompt[last.start() :], ids
        # SentencePiece would put a space before a reply that is encoded alone. So it is encoded
        # after its prompt or, if the two merge, after other text.
        for before in (lead, "\n", "0"):
            ids = lead_ids if before is lead else encode(before, self._limit)
            joined = encode(before + reply, len(ids) + room)
            if starts_with(joined, ids):
                return prompt_ids, joined[len(ids) :]
        return prompt_ids, encode(reply, room)
