"""Input beyond a limit is refused, and below it the work grows no faster than the job."""

import gzip
import os
from collections import Counter

import pytest

from chat_models import DEFAULT_SYSTEM, THINKING, TOOLS
from preparing import PAIR, answered, chat, message, tool_call
from stepfuse.prepare._search import Search
from stepfuse.prepare._template import ChatTemplate
from stepfuse.prepare._tokenizer import Tokenizer

DEEP = "[" * 100_000


@pytest.fixture
def work(monkeypatch):
    """Counts what is rendered and encoded. The longest text to be encoded sets the memory."""
    counts = Counter()
    encode, render = Tokenizer._encode, ChatTemplate.render

    def counting_encode(self, text):
        counts["characters"] += len(text)
        counts["longest"] = max(counts["longest"], len(text))
        return encode(self, text)

    def counting_render(self, chat, messages, as_prompt=False):
        counts["messages"] += len(messages)
        return render(self, chat, messages, as_prompt)

    monkeypatch.setattr(Tokenizer, "_encode", counting_encode)
    monkeypatch.setattr(ChatTemplate, "render", counting_render)
    return counts


@pytest.mark.parametrize("template", [DEFAULT_SYSTEM, None])
@pytest.mark.parametrize("key", ["prompt", "completion"])
def test_a_long_message_is_encoded_only_as_far_as_it_is_kept(preparer, work, template, key):
    documents = preparer(template)([PAIR | {key: "z" * 5_500_000}, PAIR])
    assert [len(each.ids) for each in documents[:-1]] == ([] if key == "prompt" else [2049])
    assert work["characters"] < 200_000


def test_a_long_chat_that_is_kept_is_encoded_in_parts(prepare, work):
    text = "z " * 100_000
    [document] = prepare([chat(text, text)], "--max-length=1000000")
    assert prepare.mark(document).endswith(f"{text}<end>\n<turn>assistant\n«{text}<end>»")
    assert work["longest"] < 70_000


def test_work_is_linear_in_a_chats_turns(prepare, work):
    def cost(turns):
        work.clear()
        [document] = prepare([chat(*["Q z", "z A"] * turns)], "--max-length=1000000")
        assert prepare.mark(document).count("«z A<end>»") == turns
        return work.copy()

    short, long = cost(200), cost(800)
    assert long["characters"] < 4.5 * short["characters"]
    assert long["messages"] < 4.5 * short["messages"]


@pytest.mark.parametrize("written", ["tojson", "tojson(sort_keys=true)"])
@pytest.mark.parametrize("value", [lambda _: None, lambda n: f"line {n}\nz"], ids=["null", "lines"])
def test_the_search_is_linear_in_a_calls_values(preparer, monkeypatch, written, value):
    prepare = preparer(TOOLS.replace("arguments | tojson", f"arguments | {written}"))
    find, searched = Search._find, []

    def counting_find(self, text, start, end):
        searched.append(end - start)
        return find(self, text, start, end)

    def cost(count):
        searched.clear()
        arguments = {f"key{n * 7919 % count:05}": value(n) for n in range(count)}
        prepare([answered("", tool_calls=[tool_call(arguments)])])
        return sum(searched)

    monkeypatch.setattr(Search, "_find", counting_find)
    assert cost(4000) < 4.5 * cost(1000)


@pytest.mark.parametrize("template", [DEFAULT_SYSTEM, THINKING])
def test_turns_beyond_the_length_limit_are_not_rendered(preparer, work, template):
    prepare = preparer(template)
    prepare([chat(*["Q", "A"] * 5000)], "--max-length=200")
    assert "truncated   1 record" in prepare.log
    assert work["messages"] < 2000


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat(*"Q" * 10_001), '"messages" has 10,001 messages, and may have 10,000'),
        (chat("Q", "A", tools=DEEP), '"tools": JSON may be nested at most 64 deep'),
        (chat("Q", "A", tools=f'[{{"a": {"[" * 63}{"]" * 63}}}]'), "nested at most 64 deep"),
        (chat("Q", "A", chat_template_kwargs=DEEP), "nested at most 64 deep"),
        (
            {"messages": [message("assistant", "", tool_calls=[tool_call(DEEP)])]},
            '"arguments" of a tool call in message 1 of "messages": JSON may be nested',
        ),
    ],
)
def test_a_record_beyond_a_limit_is_refused(preparer, record, cause):
    assert cause in preparer(TOOLS).refusal_of_last(record)


def test_json_may_be_nested_to_the_limit(preparer):
    tools = f'[{{"a": {"[" * 62}{"]" * 62}}}]'
    assert tools in preparer(TOOLS).marked([chat("Q", "A", tools=tools)])[0]


@pytest.mark.parametrize(
    ("name", "mebibytes"), [("config.json", 4), ("chat_template.jinja", 4), ("tokenizer.json", 64)]
)
def test_a_models_file_beyond_its_limit_is_refused_unread(prepare, name, mebibytes):
    os.truncate(prepare.write("", f"model/{name}"), (mebibytes << 20) + 1)
    assert f"{name}: this file may have at most {mebibytes} MiB" in prepare.refusal([{"text": "T"}])


@pytest.mark.parametrize(
    ("data", "cause"),
    [(DEEP, ": JSON may be nested"), (gzip.compress(b" " * 5_000_000), ":1: the byte 0x8b is not")],
    ids=["deep", "zipped"],
)
def test_a_models_small_file_may_be_beyond_a_limit_too(prepare, data, cause):
    prepare.write(data, "model/tokenizer_config.json")
    assert f"tokenizer_config.json{cause}" in prepare.refusal([{"text": "T"}])
