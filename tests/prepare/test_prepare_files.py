"""Files as people save them, broken ones, and long ones."""

import codecs
import gzip
import json
import lzma
import random
import tracemalloc

import pytest

from preparing import chat, csv_text, json_lines, parquet_bytes
from stepfuse import _text_file
from stepfuse.prepare import _batches, main

RECORDS = [chat('é "日本"\n😀', "A\u2028B"), {"text": "[{,}]"}, {"prompt": "P", "completion": "C"}]
LINES = json_lines(RECORDS)
GOOD = json_lines(RECORDS[:2])

SAME_RECORDS = {
    "bom": "\ufeff" + LINES,
    "joined files": "\ufeff" + LINES.replace("}\n", "}\n\ufeff"),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "crlf": LINES.replace("\n", "\r\n"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\t\n\n"),
    "no last line end": LINES.rstrip(),
    "gzip": gzip.compress(("\ufeff" + LINES).encode()),
    "NaN": [record | {"source": float("nan")} for record in RECORDS],
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "extra keys": [{"id": -1.5e-7, **record, "tags": [True, None]} for record in RECORDS],
}


@pytest.mark.parametrize("form", SAME_RECORDS)
def test_every_form_gives_the_same_tokens_however_it_is_read(prepare, form, monkeypatch):
    expected = prepare(RECORDS)
    assert prepare(SAME_RECORDS[form], name="misnamed.txt") == expected
    for size in (1, 7):
        monkeypatch.setattr(_text_file, "CHUNK_SIZE", size)
        assert prepare(SAME_RECORDS[form]) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a" "b": 1}', "invalid JSON: Expecting ',' delimiter after '{\"text\": \"a\" '"),
        ('{"text": "a"', "invalid JSON: Expecting ',' delimiter"),
        ('{"text": "a', "invalid JSON: Invalid control character"),
        ('"words"', 'a record must be an object, not "words"'),
        ('{"text": 5}', 'the "text" of the record must be a string, not 5'),
        ('{"prompt": 5, "completion": "a"}', "must be a string or a list, not 5"),
        (json.dumps(chat(["Q"], "A")), 'each item of the "content" of message 1'),
        ('{"prompt": "a", "completion": null}', 'this one has "prompt", "completion" (null)'),
        ('{"messages": "a"}', 'the "messages" of the record must be a list'),
        ('{"messages": [{"from": "human"}]}', 'message 1 of "messages" has no "role"'),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', 'has the role "gpt"'),
        ('{"messages": [{"role": "user"}]}', 'has no "content"'),
        (json.dumps(chat([{"type": "image_url"}], "A")), 'a part of type "image_url"'),
        ('{"text": "a", "text": "b"}', 'the key "text" has two values'),
        ('{"text": "a", "id": 1e99999999999999999999}', "a number is too large"),
        ('{"text": "\\ud83d"}', "\\ud83d is half of a surrogate pair"),
        ('{"text": "caf\udce9"}', "the byte 0xe9 is not UTF-8"),
        pytest.param('{"a": ' + "[" * 200_000, "JSON may be nested at most 64 deep", id="deep"),
    ],
)
def test_a_broken_record_is_named_and_nothing_is_written(prepare, line, cause):
    message = prepare.refusal(f"{GOOD}\n{line}\n{GOOD}".encode(errors="surrogateescape"))
    assert message.startswith("stepfuse-prepare: data.jsonl:4: ")
    assert cause in message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('[{"text": "a"}, {"txt": "b"}]', "data.jsonl:1: record 2: a record needs"),
        ('[\n{"text": "a"},\n', "data.jsonl:3: the file ends before the array's closing ]"),
        ('[{"text": "a"}\n{"text": "b"}]', "data.jsonl:2: expected , or ] after record 1"),
        ("text,label\n", "data.jsonl:1: invalid JSON"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "data.jsonl: damaged gzip data"),
        (LINES.encode("utf-16")[:-1], "data.jsonl: damaged UTF-16 text"),
        ("", "data.jsonl: nothing to train on"),
        ([chat("Q")], "dropped     1 record with no reply"),
    ],
)
def test_a_broken_file_is_named(prepare, data, cause):
    assert cause in prepare.refusal(data)


def test_refuses_a_record_beyond_the_limit(prepare):
    message = prepare.refusal([{"text": "a"}, {"text": "z" * 17_000_000}])
    assert "data.jsonl:2: a record may have at most 16,777,216 characters" in message


def test_compression_is_told_by_content_not_by_name(prepare):
    assert prepare(RECORDS, name="unpacked.jsonl.gz") == prepare(RECORDS)


def test_text_after_a_long_blank_start_is_kept(prepare):
    assert "z" in prepare.marked("\r\n" * 40_000 + "z", "--validation-fraction=0", name="a.txt")[0]


def test_only_gzip_is_taken_for_compression(prepare):
    assert prepare.marked("BZhang", "--validation-fraction=0", name="a.txt") == ["B«Zhang<end>»"]
    assert "is not UTF-8 text" in prepare.refusal(lzma.compress(LINES.encode()))


def test_a_table_is_not_taken_for_text_unless_asked(prepare):
    assert "no row is a header" in prepare.refusal("a,b\n", name="data.csv")
    assert "save it as CSV or Parquet" in prepare.refusal("PK", name="data.xlsx")
    assert prepare.marked("z,b\n", "--format=text", name="data.csv") == ["z«,b\n<end>»"]


def test_several_inputs_are_read_in_order(prepare):
    others = prepare.write("[1] z\r\n\r\nz", "notes"), prepare.write("\n", "blank.txt")
    assert prepare.marked([{"text": "zz"}], *others) == ["z«z<end>»", "[«1] z\n\nz<end>»"]
    assert "missing.txt: No such file" in prepare.refusal(RECORDS, prepare.folder / "missing.txt")


@pytest.mark.parametrize("name", ["data.jsonl", "link", "model/tokenizer.json"])
def test_never_overwrites_an_input(prepare, name):
    (prepare.folder / "link").symlink_to("data.jsonl")
    assert "would overwrite" in prepare.refusal(RECORDS, "-o", prepare.folder / name)


WORDS = [
    "the",
    " quick",
    "fox",
    " ",
    "\n",
    "\n\n",
    "1234567890",
    "é",
    "日本",
    "😀",
    "<turn>",
    "aaa",
]
LONG_TEXTS = {
    "mixed": "".join(random.Random(0).choices(WORDS, k=5000)),
    "one letter": "a" * 30_001,
    "no spaces": "日本😀" * 1500,
    "spaces": "x" + " " * 20_000 + "x",
}


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("kind", LONG_TEXTS)
def test_streamed_text_has_the_tokens_of_the_whole(preparer, kind, sentencepiece, monkeypatch):
    prepare, text = preparer(bos=True, sentencepiece=sentencepiece), LONG_TEXTS[kind]
    expected = prepare.tokenizer.encode(text + "<end>")
    flags = "--validation-fraction=0", "--special-tokens=tokens"
    for size in (333, 4096):
        monkeypatch.setattr(_text_file, "CHUNK_SIZE", size)
        [document] = prepare(text, *flags, name="book.txt")
        assert document.ids == expected
        assert all(document.trained[1:])


@pytest.mark.parametrize("form", ["line", "array", "csv", "parquet"])
def test_memory_does_not_grow_with_the_data(prepare, form, monkeypatch):
    monkeypatch.setattr(_text_file, "CHUNK_SIZE", 2048)
    monkeypatch.setattr("stepfuse.prepare._split._PART_TOKENS", 1024)
    monkeypatch.setattr(_batches, "_BATCH_ROWS", 8)

    def peak(count):
        records = [{"text": "z" * 100}] * count
        writers = {"array": json.dumps, "csv": csv_text, "parquet": parquet_bytes}
        data = "z " * 100 * count if form == "line" else writers[form](records)
        path = prepare.write(data, f"data.{form}")
        tracemalloc.start()
        try:
            main([str(path), "--jobs=2", f"--model={prepare.model}", f"--output={prepare.output}"])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # Imports what is needed.
    assert peak(2000) < peak(200) + 100_000
