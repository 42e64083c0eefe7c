"""The text is large, seen at most once, and held out by file."""

import pytest

from source_corpus import draw_sequences

# Every byte differs, so each tells where it came from.
FILES = [bytes(range(100)), bytes(range(100, 250))]


def test_training_text_is_20_mb_and_shares_no_file_with_held_out_text(corpus):
    assert sum(map(len, corpus.training_files)) >= 20e6
    assert len(corpus.held_out_files) >= 50
    files = corpus.training_files + corpus.held_out_files
    assert len(set(files)) == len(files)


def test_sequences_are_whole_shuffled_and_share_no_byte():
    text = draw_sequences(FILES, count=30, length=8, seed=0)
    assert len(text) == len(set(text)) == 30 * 8 + 1
    firsts = list(text[:-1:8])
    assert text[:-1] == b"".join(bytes(range(first, first + 8)) for first in firsts)
    assert firsts != sorted(firsts)


def test_the_seed_alone_decides_the_order():
    first, again, other = (draw_sequences(FILES, 30, 8, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_text_is_never_repeated_to_fill_a_run():
    with pytest.raises(ValueError, match="250 bytes of text are too few for 31 sequences of 8"):
        draw_sequences(FILES, count=31, length=8, seed=0)
