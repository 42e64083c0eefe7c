"""Whatever a record says is in its tokens, or the record is refused by line and key."""

import pytest

from chat_models import ASK, DEFAULT_SYSTEM, HEADERS, SYSTEM, THINKING, TOOLS
from preparing import PAIR, QUESTION, answered, chat, message, tool_call

ALPACA = {"instruction": "Add.", "input": "2, 3", "output": "Five."}
TOOL = {"name": "add", "description": "Sums.", "parameters": {"properties": {"type": {}}}}


def calling(arguments, *more, content=None):
    return answered(content, *more, tool_calls=[tool_call(arguments, id="a")])


def with_results(*ids):
    calls = [tool_call({}, id=each) for each in sorted(ids)]
    results = [message("tool", "5", tool_call_id=each, name="add") for each in ids]
    return answered(None, *results, message("assistant", "A"), tool_calls=calls)


@pytest.mark.parametrize("record", [chat("Q", "A"), PAIR, {"instruction": "Q", "output": "A"}])
def test_a_system_key_is_the_system_prompt(prepare, record):
    assert prepare.marked([record | {"system": "Answer in French."}]) == [
        f"<turn>system\nAnswer in French.<end>\n{ASK}«A<end>»"
    ]


@pytest.mark.parametrize(
    "record",
    [
        answered("Five.", thinking="Count on."),
        answered("Five.", reasoning="Count on."),
        answered("Five.", reasoning_content="Count on.", reasoning="Count on.", thinking=""),
        answered([{"type": "thinking", "thinking": "Count on."}, {"text": "Five."}]),
        answered([{"type": "reasoning", "text": "Count on."}, {"text": "Five."}]),
        {"prompt": "Q", "completion": "Five.", "reasoning": "Count on."},
    ],
)
def test_reasoning_is_trained_under_any_of_its_names(preparer, record):
    assert preparer(THINKING).marked([record]) == [f"{ASK}«<think>Count on.</think>Five.<end>»"]


def test_earlier_reasoning_is_trained_in_its_own_document(preparer):
    record = answered("A", QUESTION, message("assistant", "B", thinking="Two"), thinking="One")
    assert preparer(THINKING).marked([record]) == [
        f"{ASK}«<think>One</think>A<end>»",
        f"{ASK}A<end>\n{ASK}«<think>Two</think>B<end>»",
    ]


def test_alpaca_is_a_chat_once_its_text_is_ignored(prepare):
    assert prepare.marked([ALPACA | {"text": "### Add."}], "--ignore-keys=text") == [
        f"{SYSTEM}<turn>user\nAdd.\n\n2, 3<end>\n<turn>assistant\n«Five.<end>»"
    ]


@pytest.mark.parametrize("mark", [{"label": False}, {"train": False}, {"weight": 0}])
def test_what_is_marked_as_bad_is_not_trained(prepare, mark):
    good = {key: not value for key, value in mark.items()}
    later = [QUESTION, message("assistant", "B", **good)]
    records = [PAIR | mark, chat("Q", "A", **mark), answered("A", *later, **mark), PAIR | good]
    assert prepare.marked(records) == [
        f"{SYSTEM}{ASK}A<end>\n{ASK}«B<end>»",
        f"{SYSTEM}{ASK}«A<end>»",
    ]
    assert "dropped     2 records marked as not to be trained" in prepare.log


def test_a_records_template_variables_are_its_own(preparer):
    records = [PAIR | {"chat_template_kwargs": {"enable_thinking": False}}, PAIR]
    assert preparer(THINKING).marked(records) == [
        f"{ASK}<think></think>«A<end>»",
        f"{ASK}«<think></think>A<end>»",
    ]


def test_a_key_that_the_template_shows_is_used(preparer):
    prepare = preparer(DEFAULT_SYSTEM.replace("m.content", "m.name | default('') + m.content"))
    [text] = prepare.marked([{"prompt": [QUESTION | {"name": "Ann: "}], "completion": "A"}])
    assert "<turn>user\nAnn: Q<end>" in text


@pytest.mark.parametrize("written", ["call.function.arguments", "call.function.arguments | string"])
def test_a_template_that_takes_arguments_as_a_string_gets_json(preparer, written):
    prepare = preparer(TOOLS.replace("call.function.arguments | tojson", written))
    assert prepare.marked([calling({"a": True})]) == [f'{ASK}«add{{"a": true}}<end>»']


def test_a_tool_result_may_be_quoted(preparer):
    record = calling({}, message("tool", 'Say "5"\n'), message("assistant", "A"))
    assert '"Say \\"5\\"\\n"<end>' in preparer(HEADERS).marked([record])[-1]


def test_bookkeeping_and_ignored_keys_are_counted(preparer):
    prepare = preparer(TOOLS)
    records = [
        answered("A", name="Ann", id=7) | {"ID": 1, "source": "web", "score": 2, "note": ""},
        PAIR | {"source": "web", "schema_version": 2, "split": "train", "label": False},
        with_results("a", "b"),
    ]
    first, second, third = prepare.marked(
        records, "--ignore-keys=name,score", "--ignore-keys=label"
    )
    assert first == second == f"{ASK}«A<end>»"
    assert "«add{}add{}<end>»" in third
    counts = {"ID": 1, "id": 2, "source": 2, "score": 1, "name": 2, "label": 1, "tool_call_id": 1}
    for key, count in counts.items():
        assert f'passed over "{key}" in {count} record' in prepare.log


def test_ignored_reasoning_is_left_out(prepare):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}]
    records = [answered("A", thinking="Hm"), answered(parts)]
    assert prepare(records, "--ignore-keys=thinking,text") == prepare([PAIR, PAIR])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "2+3?", "output": "Five."}, 'has "output", which would not be used; to train'),
        (ALPACA | {"text": "### Add."}, "give --ignore-keys text"),
        (chat("Q", "A", prompt="Other"), "--ignore-keys prompt"),
        (chat("Q", "A", conversations=[{"from": "gpt", "value": "B"}]), '"conversations"'),
        (chat("Q", "A", chosen="A", rejected="B"), "--ignore-keys chosen,rejected"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 'this one has "prompt", "chosen"'),
        (ALPACA | {"history": [["Q"]]}, 'each item of "history" must be two strings'),
        (chat("Q", "A", history=[["Q", "A"]]), "--ignore-keys history"),
        ({"problem": "Q", "solution": "So, 5.", "answer": "5"}, "--ignore-keys answer"),
        (PAIR | {"question": "Other", "answer": "B"}, "--ignore-keys question,answer"),
        (PAIR | {"system": "Be kind.", "System": "Be brief."}, '"System"'),
        (PAIR | {"image_url": "a.png"}, '"image_url"'),
        (PAIR | {"original_version": "teh cat"}, '"original_version"'),
        (PAIR | {"source": "The cat sleeps."}, "--ignore-keys source"),
        (answered("A", weight=0) | {"answer": "A"}, "--ignore-keys answer"),
        (PAIR | {"score": 0}, '"score"'),
        (PAIR | {"split": "test"}, '"split"'),
        (PAIR | {"label": 0}, 'the "label" of the record must be true or false'),
        (PAIR | {"weight": 0.5}, 'the "weight" of the record must be 0 or 1'),
        (PAIR | {"weight": 1, "train": False}, "disagree"),
        ({"text": "T", "label": False}, "--ignore-keys label"),
        ({"text": "T", "system": "Be brief."}, '"system"'),
        ({"messages": [message("system", "A")], "system": "B"}, '"system" differs'),
        ({"messages": [QUESTION | {"train": True}]}, 'message 1 of "messages" has "train"'),
        (answered(None, refusal="No."), 'has no "content"; it has "role", "refusal"'),
        (answered("", function_call={"name": "add"}), '"function_call"'),
        (answered("A", thinking="One", reasoning="Two"), 'differs from its "reasoning"'),
        (answered([{"text": "A", "image": "a.png"}]), '"image"'),
        (answered([{"text": "A"}, {"type": "thinking", "text": "B"}]), "part after its text"),
        (answered("", tool_calls=[{"name": "add", "parameters": {"a": 1}}]), '"parameters"'),
        (calling('{"a": 1, "a": 2}'), 'the key "a" has two values'),
        (calling('{"a": 1} {"a": 2}'), "Extra data"),
        (calling('{"a": 1e999}'), "would round"),
        (calling('{"a": 3.14159265358979323846}'), "would round"),
        (PAIR | {"chat_template_kwargs": {"mood": 1}}, 'the chat template has no "mood"'),
    ],
)
def test_refuses_a_key_that_would_not_be_used(preparer, record, cause):
    assert cause in preparer(TOOLS).refusal_of_last(PAIR, record)


FIRST_SYSTEM_ONLY = TOOLS.replace("m.role in ['system',", "m is sameas messages[0] or m.role in [")
NO_ARGUMENTS = TOOLS.replace(" + call.function.arguments | tojson", "")
LATER = [QUESTION, message("assistant", "B")]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (TOOLS, answered("A", reasoning_content="Hm"), '"reasoning_content" of message 2'),
        (TOOLS, answered("A", thinking="A"), "--ignore-keys thinking"),
        (TOOLS, answered("I am Ann", name="Ann"), 'ignores the "name" of message 2'),
        (TOOLS, answered("A", refusal="No."), 'ignores the "refusal"'),
        (TOOLS, answered("A", Weight=0), 'ignores the "Weight"'),
        (TOOLS, answered("A", extra={"a": []}), 'ignores the "extra"'),
        (TOOLS, with_results("b", "a"), "put the results in the order of their calls"),
        (HEADERS, calling({}, content="add"), 'ignores the "content" of message 2'),
        (HEADERS, with_results("a", "b"), 'ignores the "tool_calls"'),
        (NO_ARGUMENTS, calling({"a": "add"}), 'ignores the "tool_calls"'),
        (TOOLS.replace("ts | tojson", "ts | list | tojson"), calling({"a": 12}), "alters '12'"),
        (THINKING, answered("A <think>B</think> A"), "alters 'A <think>B</think> A'"),
        (FIRST_SYSTEM_ONLY, answered("A", message("system", "Q"), *LATER), '"system" in message 3'),
        (TOOLS.replace("m.content", "m.content[:20]"), chat("Q" * 21, "A"), "alters 'QQQQ"),
        (TOOLS.replace("in messages", "in messages[-4:]"), chat(*"123456"), "does not follow"),
        (TOOLS.replace("tools | tojson", "tools[0].name"), PAIR | {"tools": [TOOL]}, "'Sums.'"),
        (None, PAIR | {"system": "Be brief."}, '"system" needs a chat template'),
        (None, PAIR | {"thinking": "Hm"}, '"thinking" needs a chat template'),
    ],
)
def test_refuses_what_the_rendered_text_lacks(preparer, template, record, cause):
    assert cause in preparer(template).refusal_of_last(PAIR, record)


def test_a_system_key_repeats_only_the_first_message(prepare):
    system, text = message("system", "S"), "<turn>system\nS<end>\n"
    first = {"messages": [system, *LATER], "system": "S"}
    later = answered("A", system, *LATER) | {"system": "S"}
    assert prepare.marked([first, later]) == [
        f"{text}{ASK}«B<end>»",
        f"{text}{ASK}«A<end>»\n{text}{ASK}«B<end>»",
    ]
    later["messages"].insert(0, message("system", "Other"))
    assert '"system" differs' in prepare.refusal([later])


@pytest.mark.parametrize(
    ("record", "remedy"),
    [
        ({"User": "Q", "target": "A"}, "give --columns prompt=User,completion=target"),
        ({"query": "Q", "sql": "A"}, "give --columns prompt=query,completion=NAME"),
        ({"dialog": LATER}, "give --columns messages=dialog"),
        ({"data": [PAIR]}, 'if "data" holds the records, make that list the whole file'),
    ],
)
def test_another_form_is_told_what_to_change(prepare, record, remedy):
    refusal = prepare.refusal([record])
    assert 'a record needs "messages", "conversations", "text", or a pair such as' in refusal
    assert remedy in refusal


@pytest.mark.parametrize("line", [LATER, [LATER], [{"from": "human", "value": "Q"}]])
def test_a_bare_list_of_messages_is_told_to_be_wrapped(prepare, line):
    assert 'wrap each chat as {"messages": [...]}' in prepare.refusal([line], name="chats")
