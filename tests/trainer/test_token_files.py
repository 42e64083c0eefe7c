"""Token files that are old, damaged or huge."""

import json
import struct
import zlib
from pathlib import Path

import pytest

from documents import (
    HEADER_BYTES,
    Document,
    header,
    mean_loss,
    random_documents,
    starts,
    write_documents,
)
from reference_model import write_token_file
from trainer_cli import FIXTURES, read_metrics, refusal, sequences_per_epoch, succeed, train

# Its losses are transformers'. It must never be regenerated.
VERSION_1 = FIXTURES / "token-file-v1"
TINY = {"model": "tiny", "device": "cpu", "seq_len": 16, "batch_size": 2, "steps": 2}

# 30 tokens, in three training documents and one for validation.
DOCUMENTS = random_documents([9, 5, 12, 4], vocab=256)
STARTS = HEADER_BYTES + 4 * 30


def overwrite(offset, layout, value):
    field = struct.pack(layout, value)
    return lambda whole: whole[:offset] + field + whole[offset + len(field) :]


def test_format_version_1_is_still_read():
    inputs = {"model": FIXTURES / "checkpoint-v1/initial", "data": VERSION_1 / "tokens.bin"}
    run = train(**TINY | inputs | {"steps": 1, "lr": 0})
    expected = json.loads((VERSION_1 / "losses.json").read_text())
    assert {key: run.metrics[0][key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        pytest.param(overwrite(8, "<I", 2), "version 2", id="later-version"),
        pytest.param(overwrite(8, "<I", 0), "version 0", id="no-version"),
        pytest.param(lambda whole: whole[:20], "truncated", id="cut-in-the-header"),
        pytest.param(lambda whole: whole[:100], "truncated", id="cut-in-the-tokens"),
        pytest.param(lambda whole: whole[:-1], "truncated", id="cut-in-the-starts"),
        pytest.param(lambda whole: whole * 2, "too long", id="two-files-joined"),
        pytest.param(overwrite(16, "<Q", 2**61 + 3), "damaged", id="documents-that-overflow"),
        pytest.param(overwrite(32, "<Q", 2**62 + 30), "damaged", id="tokens-that-overflow"),
        pytest.param(overwrite(STARTS, "<Q", 1), "start", id="late-first-start"),
        pytest.param(overwrite(STARTS + 8, "<Q", 20), "start", id="starts-out-of-order"),
        pytest.param(overwrite(STARTS + 8, "<Q", 2**63), "start", id="start-beyond-the-file"),
        pytest.param(overwrite(STARTS + 8, "<Q", 1), "fewer than 2", id="document-of-one-token"),
        pytest.param(overwrite(STARTS + 32, "<Q", 31), "start", id="wrong-end"),
    ],
)
def test_a_damaged_file_is_refused_by_its_cause(tmp_path, damage, cause):
    path = write_documents(tmp_path / "tokens.bin", DOCUMENTS[:3], DOCUMENTS[3:])
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(data=path, dry_run=True, **TINY)
    assert str(path) in message
    assert cause in message.replace(str(path), "")


@pytest.mark.parametrize("first", [HEADER_BYTES, STARTS - 8], ids=["all", "the-last-two"])
def test_zeroed_tokens_do_not_match_the_checksum(tmp_path, first):
    path = write_documents(tmp_path / "tokens.bin", DOCUMENTS)
    whole = path.read_bytes()
    whole = overwrite(48, "<I", zlib.crc32(whole[HEADER_BYTES:]))(whole)
    path.write_bytes(whole)
    succeed(data=path, dry_run=True, **TINY)
    path.write_bytes(whole[:first] + bytes(STARTS - first) + whole[STARTS:])
    assert "do not match its checksum" in refusal(data=path, dry_run=True, **TINY)


def test_zeroed_tokens_are_found_in_a_file_with_no_checksum(tmp_path):
    path = write_documents(tmp_path / "tokens.bin", DOCUMENTS)
    whole = path.read_bytes()
    message = "zeros have taken the place of its tokens"
    for first in (HEADER_BYTES, STARTS - 4 * 6):
        path.write_bytes(whole[:first] + bytes(STARTS - first) + whole[STARTS:])
        assert message in refusal(data=path, **TINY)
    for tokens in ([0] * 99, [1] * 99 + [0] * 2**19):
        assert message in refusal(data=write_token_file(path, tokens), **TINY)


def test_a_bad_llm_c_token_is_found_before_the_first_step(tmp_path):
    """It lies beyond the first of the blocks in which the file is read."""
    tokens = [1] * 2**19
    tokens[-100] = 70_000
    data = write_token_file(tmp_path / "tokens.bin", tokens)
    message = refusal(data=data, dry_run=True, **TINY)
    assert f"{data} holds token 70000, beyond the model's vocabulary of 256" in message


def test_a_file_with_nothing_to_train_on_is_refused(tmp_path):
    path = write_documents(tmp_path / "tokens.bin", [], DOCUMENTS)
    assert "no training documents" in refusal(data=path, **TINY)
    path = write_documents(path, [document.trained_at(0) for document in DOCUMENTS], DOCUMENTS)
    assert "nothing to train on" in refusal(data=path, **TINY)


def test_a_token_beyond_the_vocabulary_is_refused_before_training(tmp_path):
    path = write_documents(tmp_path / "tokens.bin", [*DOCUMENTS, Document([1, 256], [True] * 2)])
    message = refusal(data=path, dry_run=True, **TINY)
    assert str(path) in message
    assert "token 256, beyond the model's vocabulary of 256" in message


@pytest.mark.parametrize("split", ["training", "validation"])
def test_a_header_that_understates_its_largest_token_is_found_out(tmp_path, device, split):
    foreign = [Document([1, 70_000, 2], [True] * 3)]
    splits = (foreign, DOCUMENTS) if split == "training" else (DOCUMENTS, foreign)
    path = write_documents(tmp_path / "tokens.bin", *splits)
    path.write_bytes(overwrite(12, "<I", 255)(path.read_bytes()))
    message = refusal(data=path, **TINY | {"device": device, "dtype": "fp32"})
    assert "token 70000, beyond the model's vocabulary of 256" in message


def test_a_file_far_larger_than_memory_is_not_read_whole(tmp_path, untied):
    """A terabyte of holes, and then one validation document."""
    seq_len, count, length = 128, 2**18, 2**20 + 1
    (last,) = random_documents([50])
    path = tmp_path / "sparse.bin"
    try:
        with path.open("wb") as file:
            file.write(header(max(last.ids), count, 1, count * length + 50))
            file.seek(HEADER_BYTES + 4 * count * length)
            file.write(last.encoded() + starts([length] * count + [50]))
        flags = {"model": untied.flags["model"], "device": "cpu", "seq_len": seq_len}
        log = succeed(data=path, steps=1, lr=0, no_save=True, metrics="metrics", **flags)
    finally:
        path.unlink()
    (step,) = read_metrics(Path("metrics"))
    assert sequences_per_epoch(log) == 2**31
    assert f"trained 1 steps on {seq_len} tokens" in log
    assert step["device_bytes"] < 2**30
    assert step["val_loss"] == pytest.approx(mean_loss(untied.model, [last]).item(), rel=1e-5)
