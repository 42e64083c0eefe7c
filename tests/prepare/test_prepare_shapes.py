"""The same chats give the same token file, whatever their shape and their kind of file."""

import gzip
import json

import pytest

from chat_models import ASK, SYSTEM, TOOLS
from preparing import PAIR, chat, csv_text, json_lines, message, parquet_bytes, tool_call

# What a reader might retype, trim, or take for its own syntax.
TEXTS = ["007", "2024-01-02", "1e5", "1.50", "TRUE", "NA", "null", "None", " padded ", "=1+1"]
TEXTS += ['"quoted"', 'a,b;c\td|"e"', "one\ntwo\n\nthree", "a\r\nb\rc\fd\u2028e", "é 日本 😀"]
TEXTS += ['["a"]', '{"a": null}', "sep=;", "back\\slash", "# no comment", "prompt"]
# A system prompt or none, a question and its answer.
CHATS = [("" if n % 3 else f"S{n}", text, TEXTS[n - 1]) for n, text in enumerate(TEXTS)]


def messages(system, question, answer):
    return [message("system", system)] * bool(system) + chat(question, answer)["messages"]


def sharegpt(turns):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names.get(m["role"], m["role"]), "value": m["content"]} for m in turns]


def pair(prompt, reply, system_key="system"):
    return lambda s, q, a: {prompt: q, reply: a} | ({system_key: s} if s else {})


def alpaca(system, question, answer):
    instruction, _, given = question.partition("\n\n")
    text = f"Below is a task.\n### Instruction:\n{instruction}\n{given}\n### Response:\n{answer}"
    parts = {"instruction": instruction, "input": given, "output": answer}
    return parts | {"text": text, "system": system}


SHAPES = {
    "messages": lambda *c: {"messages": messages(*c)},
    "messages as a string": lambda *c: {"messages": json.dumps(messages(*c))},
    "sharegpt": lambda *c: {"id": "1", "conversations": sharegpt(messages(*c))},
    "lists": lambda *c: {"prompt": messages(*c)[:-1], "completion": messages(*c)[-1:]},
    "alpaca": alpaca,
    "alpaca with no input": pair("instruction", "output"),
    "prompt and completion": pair("prompt", "completion"),
    "prompt and response": pair("prompt", "response"),
    "question and answer": pair("question", "answer"),
    "capitals": pair("Question", "RESPONSE", "System_Prompt"),
    "mapped": pair("Frage, kurz", "text", "Rolle"),
}
FLAGS = {"mapped": ["--columns=prompt=Frage, kurz,completion=text", "--columns=system=rolle"]}
KINDS = {
    "jsonl": json_lines,
    "json": lambda records: json.dumps(records, indent=1),
    "parquet": lambda records: parquet_bytes(records, row_group_size=4),
    "csv": csv_text,
    "tsv": lambda records: csv_text(records, delimiter="\t"),
    "csv.gz": lambda records: gzip.compress(csv_text(records, delimiter=";").encode()),
}


def token_file(prepare, data, *flags, name="data.jsonl"):
    prepare(data, *flags, name=name)
    return prepare.output.read_bytes()


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_kind_of_file_gives_the_same_token_file(prepare, shape):
    expected = token_file(prepare, [SHAPES["messages"](*each) for each in CHATS])
    assert (len(prepare.training), len(prepare.validation)) == (len(CHATS) - 1, 1)
    trained = "".join(map(prepare.mark, prepare.training + prepare.validation))
    assert all(f"«{text}<end>»" in trained for text in TEXTS)
    records = [SHAPES[shape](*each) for each in CHATS]
    for kind, write in KINDS.items():
        written = token_file(prepare, write(records), *FLAGS.get(shape, ()), name=f"data.{kind}")
        assert written == expected, kind


ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
SAY = {
    "name": "say",
    "description": "Says.",
    "parameters": {"properties": {"b": {"type": "string"}}},
}
# A Parquet struct has one order of keys for all rows, which pyarrow takes from the first.
CALLS = [(SAY, [{"b": "2024-01-02"}, {"b": "007"}]), (ADD, [{"a": 1}]), (ADD, [{}])]


def openai_calls(tool, calls):
    asked = message("assistant", None, tool_calls=[tool_call(each) for each in calls])
    turns = [message("user", "Q"), asked, message("tool", "5"), message("assistant", "A")]
    return {"messages": turns, "tools": [{"type": "function", "function": tool}]}


def sharegpt_calls(tool, calls):
    asked = [{"name": "add", "arguments": each} for each in calls]
    turns = {"human": "Q", "function_call": json.dumps(asked if asked[1:] else asked[0])}
    turns |= {"observation": "5", "gpt": "A"}
    conversation = [{"from": role, "value": value} for role, value in turns.items()]
    return {"conversations": conversation, "tools": json.dumps([tool])}


@pytest.mark.parametrize("shape", [openai_calls, sharegpt_calls])
def test_tool_calls_are_the_same_in_every_shape_and_kind_of_file(preparer, shape):
    prepare = preparer(TOOLS)
    expected = token_file(prepare, [openai_calls(*each) for each in CALLS])
    assert '«add{"b": "2024-01-02"}add{"b": "007"}<end>»' in prepare.mark(prepare.training[0])
    records = [shape(*each) for each in CALLS]
    for kind, write in KINDS.items():
        assert token_file(prepare, write(records), name=f"data.{kind}") == expected, kind


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_may_mix_shapes_and_mark_records(prepare, kind):
    records = [
        {"instruction": "C", "output": "D", "history": [["A", "B"]], "weight": 1},
        PAIR | {"label": False},
        PAIR | {"weight": 0},
        {"question": "Q", "answer": "A", "label": True},
        {"text": "T"},
        chat("Q", "A"),
    ]
    expected = prepare([chat(*"ABCD"), PAIR, {"text": "T"}, PAIR])
    assert prepare(KINDS[kind](records), name=f"data.{kind}") == expected


def test_with_no_template_only_a_completion_continues_its_prompt(preparer):
    records = [PAIR, {"question": "Q", "answer": "A"}]
    assert preparer(None).marked(records) == ["Q«A<end>»", "Q\n\n«A<end>»"]


def test_a_mapped_column_wins_and_its_rival_must_be_ignored(prepare):
    record = PAIR | {"completion": "Bad", "chosen": "A"}
    flag = "--columns=completion=chosen"
    assert '"completion" and "chosen" both stand for' in prepare.refusal([record], flag)
    assert prepare.marked([record], flag, "--ignore-keys=completion") == [f"{SYSTEM}{ASK}«A<end>»"]
    record = PAIR | {"body": "zz"}
    assert "--ignore-keys prompt,completion" in prepare.refusal([record], "--columns=text=body")


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_column_that_is_absent_is_named(prepare, kind):
    data = KINDS[kind]([{"q": "Q", "a": "A"}])
    refusal = prepare.refusal(data, "--columns=prompt=q,completion=b", name=f"data.{kind}")
    assert 'has "q", "a", but not the "b" of --columns' in refusal
