"""CSV as spreadsheets save it, and Parquet as libraries write it."""

import datetime
import json
import sys
from decimal import Decimal

import pyarrow as pa
import pytest

from chat_models import TOOLS
from preparing import PAIR, answered, chat, csv_text, parquet_bytes, read_token_file, tool_call
from stepfuse import _text_file
from stepfuse.prepare import main

RECORDS = [chat("Why, é?", 'So; "a"\nb'), chat("007", "1.50")]
ROWS = '"Why, é?","So; ""a""\nb"\n007,1.50\n'
CLEAN = "prompt,completion\n" + ROWS
SEMICOLONS = 'prompt;completion\r\nWhy, é?;"So; ""a""\nb"\r\n007;1.50\r\n'

SAME_TABLE = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "sep line with a rare separator": 'sep=^\nprompt^completion\nWhy, é?^"So; ""a""\nb"\n007^1.50',
    "tabs in utf-16": 'prompt\tcompletion\nWhy, é?\t"So; ""a""\nb"\n007\t1.50'.encode("utf-16"),
    "carriage returns": 'prompt,completion\r"Why, é?","So; ""a""\nb"\r007,1.50\r',
    "another case": '" Prompt ",COMPLETION\n' + ROWS,
    "empty rows": "\n,\n" + CLEAN.replace("\n007", "\n\n , \n007") + ",\n\n",
    "title": "Support chats,\nExported in May\n\n" + CLEAN,
    "title that is a key": "Conversations\n" + SEMICOLONS,
    "empty columns": ',prompt,completion,\n,"Why, é?","So; ""a""\nb",\n,007,1.50,,\n',
    "row numbers": ',prompt,completion\n0,"Why, é?","So; ""a""\nb"\n1,007,1.50\n',
    "short rows": "prompt,completion,system\n" + ROWS,
    "spaces after separators": 'prompt, completion\n"Why, é?", "So; ""a""\nb"\n007, 1.50\n',
    "joined files": CLEAN.replace("\n007", "\n\ufeffprompt,completion\n007"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_as_it_is_saved_gives_the_clean_ones_tokens(prepare, form, monkeypatch):
    expected = prepare(RECORDS)
    assert prepare(SAME_TABLE[form], name="Data.CSV") == expected
    monkeypatch.setattr(_text_file, "CHUNK_SIZE", 3)
    assert prepare(SAME_TABLE[form], "--format=csv", name="data.txt") == expected


def test_what_is_passed_over_in_a_table_is_counted(prepare):
    prepare("Title\nPrompt,Completion,Score\nQ,A,1\n", "--ignore-keys=score", name="a.csv")
    assert "passed over 1 row above a header" in prepare.log
    assert 'passed over "Score" in 1 record' in prepare.log


def test_an_extra_column_is_not_met_with_advice_to_skip_its_rows(prepare):
    assert "--skip-unsuitable" not in prepare.refusal(
        "prompt,completion,Mood\nQ,A,B\n", name="a.csv"
    )


def test_one_cell_of_messages_beside_text_stays_text(prepare):
    transcript = json.dumps(chat("Q", "A")["messages"])
    data = f"prompt\tcompletion\n{transcript}\tPolite\n"
    assert prepare(data, name="a.tsv") == prepare([chat(transcript, "Polite")])


@pytest.mark.parametrize(
    ("records", "line"),
    [
        ([("Say it", '"Hello"')], 2),
        ([("Q1", "A"), ("Q2", '"open'), ("Q3", 'six inches 6"')], 3),
        ([("Q1", '"Hello" is a word')], 2),
        ([("Q1", 'six inches 6"'), ("Q2", '"""A docstring"""')], 3),
    ],
)
def test_a_tsv_whose_quotes_may_be_text_needs_a_flag(prepare, records, line):
    data = "".join("\t".join(row) + "\n" for row in [("question", "answer"), *records])
    refusal = prepare.refusal(data, "--skip-unsuitable", name="a.tsv")
    assert f"a.tsv:{line}: " in refusal
    assert "--quotes text" in refusal
    assert prepare(data, "--quotes=text", name="a.tsv") == prepare([chat(*r) for r in records])


@pytest.mark.parametrize(
    ("data", "flags", "reply"),
    [
        ('question\tanswer\nQ\t"Hello"\n', ["--quotes=csv"], "Hello"),
        ('"question"\t"answer"\n"Q"\t"Hello"\n', [], "Hello"),
        ('question\tanswer\nQ\t"One\nTwo"\n', [], "One\nTwo"),
        ('question\tanswer\nQ\tSay "Hello"\n', [], 'Say "Hello"'),
    ],
)
def test_a_tsv_whose_quotes_are_clear_is_read(prepare, data, flags, reply):
    assert prepare(data, *flags, name="a.tsv") == prepare([chat("Q", reply)])


def test_a_row_that_looks_like_a_header_does_not_displace_one(prepare):
    rows = ["first row", "second row", "Text;and more", "last row"]
    assert prepare("\n".join(["text", *rows]), name="a.csv") == prepare([{"text": r} for r in rows])
    chats = [chat("Q", "A"), chat("Is a|text|b a pipe?", "Yes")]
    assert prepare(csv_text(chats), name="a.csv") == prepare(chats)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN + "Q,Yes, and no\n", ':5: cell 3, " and no", has no name in the header on line 1'),
        (CLEAN + "Q,One\nTwo\n", ':6: the row ends before its "completion"'),
        (CLEAN + 'Q,"A\nQ,B\n', ":5: a cell starts with a quote but does not end with one"),
        (CLEAN + ",A\n", ':5: the "prompt" is empty, as under a merged cell'),
        (CLEAN + 'Q,"A" it is\n', ":5: a cell starts with a quote"),
        ("Q,A\n" + CLEAN, ":1: this may be a title or a record, as the header is on line 2"),
        ("text\nA\nText;B\nC;D\n", ":3: this may be the header, or a row under that of line 1"),
        ("Title\nFrage;Antwort\nQ;A\n", ':2: no row is a header: a record needs "messages"'),
        ("Frage;Antwort\nQ;A\n", 'has "Frage", "Antwort"; for other names, give --columns'),
        ("prompt,completion,prompt\nQ,A,B\n", ':1: two columns are named "prompt"'),
        ("prompt,completion,My note\nQ,A,B\n", "give --ignore-keys 'My note'"),
        ("messages\n\"[{'role': 'user'}]\"\n", "it has Python's quotes"),
        (CLEAN.encode("cp1252"), ":2: the byte 0xe9 is not UTF-8"),
        (CLEAN.encode("cp1252"), 'Excel calls "CSV UTF-8"'),
        ("prompt,completion\n", ": nothing to train on"),
        ("\n", ": nothing to train on"),
        pytest.param("text\n" + "z" * 2**24 + "z", ":2: a record may have at most", id="line"),
        pytest.param('text\n"' + ("z" * 1023 + "\n") * 2**14, ":2: a quote is not", id="cell"),
    ],
)
def test_a_broken_or_ambiguous_table_is_refused_with_its_cause(prepare, data, cause):
    refusal = prepare.refusal(data, name="a.csv")
    assert refusal.startswith("stepfuse-prepare: a.csv:")
    assert cause in refusal


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (pa.string(), '{"a": null}', '{"a": null}'),
        (pa.json_(), '{"a": null}', '{"a": null}'),
        (pa.map_(pa.string(), pa.int8()), [("a", None)], '{"a": null}'),
        (pa.struct({"a": pa.int8(), "b": pa.list_(pa.int8())}), {"b": [None]}, '{"b": [null]}'),
        (pa.struct({"a": pa.struct({"b": pa.int8()})}), {"a": {}}, '{"a": {}}'),
        (pa.struct({"a": pa.float32()}), {"a": 0.1}, '{"a": 0.1}'),
    ],
)
def test_only_the_nulls_that_pad_a_struct_are_left_out(preparer, kind, value, text):
    assert f"«add{text}<end>»" in preparer(TOOLS).marked(call_with(kind, value), name="a.pq")[0]


def call_with(kind, value):
    """A Parquet file of a tool call whose arguments have the type."""

    def objects(**columns):
        return pa.StructArray.from_arrays(columns.values(), list(columns))

    arguments = pa.array([value], getattr(kind, "storage_type", kind)).cast(kind)
    calls = pa.ListArray.from_arrays([0, 1], objects(name=pa.array(["add"]), arguments=arguments))
    reply = objects(role=pa.array(["assistant"]), tool_calls=calls)
    columns = {"prompt": ["Q"], "completion": pa.ListArray.from_arrays([0, 1], reply)}
    return parquet_bytes(pa.table(columns))


@pytest.mark.parametrize(
    ("value", "text"),
    [(42, "42"), (Decimal("0.00000010"), "0.00000010"), (datetime.date(2024, 1, 2), "2024-01-02")],
)
def test_a_column_whose_values_have_one_spelling_is_text(prepare, value, text):
    data = parquet_bytes([{"question": "Q", "answer": value, "date": datetime.datetime.min}])
    assert prepare(data, name="a.parquet") == prepare([chat("Q", text)])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([PAIR, {"prompt": "Q"}], 'row 2: a record needs "messages"'),
        ([{"question": "Q", "answer": 3.0}], 'row 1: the "answer" of the record must be a string'),
        ([PAIR | {"image": b"PNG"}], "--ignore-keys image"),
        ([PAIR | {"meta": nested(70)}], 'the column "meta" may be nested at most 64 deep'),
        ([{"text": "a"}, {"text": "z" * 2**24}], "row 2: a row may have at most 16,777,216 bytes"),
        (pa.table({"text": pa.array([b"a", b"\xe9"]).view(pa.string())}), "row 2: cannot read"),
        (
            [answered("", tool_calls=[tool_call({"day": datetime.datetime(2024, 1, 2)})])],
            "has the datetime value 2024-01-02 00:00:00",
        ),
    ],
)
def test_an_unsuitable_row_is_refused_with_its_cause(preparer, records, cause):
    assert cause in preparer(TOOLS).refusal(parquet_bytes(records), name="a.parquet")


@pytest.mark.parametrize("data", [b"", b"version https://git-lfs", parquet_bytes([PAIR])[:-9]])
def test_a_file_that_is_not_parquet_is_named(prepare, data):
    assert "a.parquet: cannot be read as Parquet" in prepare.refusal(data, name="a.parquet")


def test_an_ignored_column_is_counted(prepare):
    data = parquet_bytes([PAIR | {"Image": b"PNG"}])
    assert prepare([PAIR]) == prepare(data, "--ignore-keys=image", name="a.parquet")
    assert 'passed over "Image" in 1 record' in prepare.log


def test_a_folder_stands_for_its_shards_of_one_split(prepare):
    (shards := prepare.folder / "set/data").mkdir(parents=True)
    arguments = [str(shards.parent), f"--model={prepare.model}", f"--output={prepare.output}"]
    with pytest.raises(SystemExit, match="the folder has no Parquet file"):
        main(arguments)
    for name in ("train-1", "train-0", ".train-2"):
        prepare.write(parquet_bytes([{"text": name}]), f"set/data/{name}.parquet")
    prepare.write("# A data set", "set/README.md")
    main(arguments)
    assert read_token_file(prepare.output)[0] == prepare([{"text": "train-0"}, {"text": "train-1"}])
    prepare.write(parquet_bytes([PAIR]), "set/data/test-0.parquet")
    with pytest.raises(SystemExit, match=r"data/test-0\.parquet seems to be of a held-out split"):
        main(arguments)


def test_only_parquet_needs_pyarrow(prepare, monkeypatch):
    data = parquet_bytes([PAIR])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert len(prepare(CLEAN, name="a.csv")) == 2
    assert "pip install pyarrow" in prepare.refusal(data, name="a.parquet")
