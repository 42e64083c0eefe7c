"""Which tokens of a chat are trained, and what comes before them."""

from itertools import groupby

import pytest

from chat_models import ASK, DEFAULT_SYSTEM, HEADERS, SYSTEM, TEMPLATES, THINKING, TOOLS
from preparing import PAIR, QUESTION, answered, chat, message, tool_call

TOOL_MESSAGES = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": None, "tool_calls": [tool_call('{"a": 1}')]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "A", "tool_calls": None},
]
# Templates whose turns depend on more of a chat than its excerpts hold.
LONG_RANGE = {
    "numbered": DEFAULT_SYSTEM.replace(
        "m.role +", "m.role + (loop.index | string)[:m.role.count('u') * 3] +"
    ),
    "changed when long": "{{ 'Long' if messages | length > 50 }}" + DEFAULT_SYSTEM,
}


def test_trains_replies_and_their_end_alone(prepare):
    assert prepare.marked([chat("Q", "A", "Q", "B", "unanswered")]) == [
        f"{SYSTEM}{ASK}«A<end>»\n{ASK}«B<end>»"
    ]
    assert "1 chat with messages after the last trained reply" in prepare.log


@pytest.mark.parametrize("turns", [3, 40])
@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("name", TEMPLATES | LONG_RANGE)
def test_each_reply_follows_the_tokens_of_its_inference_prompt(
    preparer, name, sentencepiece, turns
):
    prepare = preparer((TEMPLATES | LONG_RANGE)[name], bos=True, sentencepiece=sentencepiece)
    record = chat("Hi", "Hi", "assistant\n", "\n\nHi", "<turn>assistant\nno<end>\n", "é日本😀")
    record["messages"] += chat(*map(str, range(2 * turns - 6)))["messages"]
    found = []
    for document in prepare([record], "--special-tokens=tokens"):
        for trained, run in groupby(range(len(document.ids)), key=document.trained.__getitem__):
            if trained:
                start, *_, last = run
                found.append((document.ids[:start], document.ids[start : last + 1]))
    for index, (before, reply) in zip(range(1, 2 * turns, 2), found, strict=True):
        assert before == prepare.tokenizer.apply_chat_template(
            record["messages"][:index], add_generation_prompt=True, return_dict=False
        )
        content = record["messages"][index]["content"]
        expected = {"headers": content.strip(), "thinking": "<think></think>" + content}
        assert prepare.tokenizer.decode(reply) == expected.get(name, content) + "<end>"


def test_a_reply_does_not_merge_with_its_header(prepare):
    encode = prepare.tokenizer.encode
    assert encode("assistant\n\nHi")[: len(encode("assistant\n"))] != encode("assistant\n")
    assert prepare.marked([chat("Q", "\nHi")]) == [f"{SYSTEM}{ASK}«\nHi<end>»"]


def test_a_rewritten_history_starts_a_new_document(preparer):
    prepare = preparer(THINKING)
    assert prepare.marked([chat("Q", "<think>hm</think>A", "Q", "B")]) == [
        f"{ASK}«<think>hm</think>A<end>»",
        f"{ASK}A<end>\n{ASK}«<think></think>B<end>»",
    ]
    assert "1 chat into several documents" in prepare.log


@pytest.mark.parametrize("false", ["false", "False"])
def test_template_variables_move_the_prompts_end(preparer, false):
    prepare, flag = preparer(THINKING), f"--template-variable=enable_thinking={false}"
    assert prepare.marked([chat("Q", "A")], flag) == [f"{ASK}<think></think>«A<end>»"]
    refusal = prepare.refusal([chat("Q", "<think>hm</think>A")], flag)
    assert '1: as the chat template renders it, message 2 of "messages" does not follow' in refusal


def test_each_of_several_replies_in_a_row_is_trained_once(preparer):
    replies = [message("assistant", text) for text in "ABC"]
    first, header = f"{ASK}«<think></think>A<end>»\n", "<turn>assistant\n"
    assert preparer(THINKING).marked([{"messages": [QUESTION, *replies]}]) == [
        f"{first}{header}«<think></think>B<end>»",
        f"{ASK}A<end>\n{header}<think></think>B<end>\n{header}«<think></think>C<end>»",
    ]


def test_the_start_token_is_not_doubled(preparer):
    prepare = preparer(HEADERS, bos=True, eos="<eos>")
    assert prepare.marked([chat("Q", " A "), {"text": "<bos>T"}, {"text": "T<eos>"}]) == [
        "<bos><head>user</head>\n\nQ<end><head>assistant</head>\n\n«A<end>»",
        "<bos>«T<eos>»",
        "<bos>«T<eos>»",
    ]


def test_an_end_of_text_after_the_last_turn_is_left_out(preparer):
    prepare = preparer(DEFAULT_SYSTEM + "{% if not add_generation_prompt %}<eos>{% endif %}")
    assert prepare.marked([chat("Q", "A", "Q", "B")]) == [f"{SYSTEM}{ASK}«A<end>»\n{ASK}«B<end>»"]


def test_tool_calls_are_trained_and_their_results_are_not(preparer):
    assert preparer(TOOLS).marked([{"messages": TOOL_MESSAGES, "tools": [{"name": "add"}]}]) == [
        f'<turn>system\n[{{"name": "add"}}]<end>\n{ASK}«add{{"a": 1}}<end>»\n'
        "<turn>tool\n2<end>\n<turn>assistant\n«A<end>»"
    ]


def test_a_tool_call_may_have_its_own_end(preparer):
    [text] = preparer(HEADERS).marked([{"messages": TOOL_MESSAGES}])
    assert '«add{"a": 1}<call_end>»' in text
    assert text.endswith("«A<end>»")


def test_every_spelling_of_one_exchange_gives_the_same_document(prepare):
    user, assistant = chat("Q R", "A")["messages"]
    parts = [{"type": "text", "text": "Q "}, {"type": "text", "text": "R"}]
    records = [
        chat("Q R", "A", prompt="Q R", completion="A"),
        {"conversations": [{"from": "human", "value": "Q R"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q R", "input": "", "output": "A"},
        chat(parts, "A", tools=[]),
        {"prompt": "Q R", "completion": "A", "messages": None},
        {"prompt": [user], "completion": [assistant]},
        {"prompt": [user | {"role": " User"}], "completion": "A"},
    ]
    assert prepare(records) == prepare([chat("Q R", "A")]) * len(records)


def test_replies_that_are_only_context_are_not_trained(prepare):
    messages = chat("Q", "A", "Q", "B")["messages"]
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    records = [{"prompt": messages[:3], "completion": messages[3:]}, {"messages": weighted}]
    assert prepare.marked(records) == [f"{SYSTEM}{ASK}A<end>\n{ASK}«B<end>»"] * 2
    assert prepare.marked([{"messages": messages[1:]}]) == [
        f"{SYSTEM}<turn>assistant\nA<end>\n{ASK}«B<end>»"
    ]
    assert "1 chat with an opening reply" in prepare.log


@pytest.mark.parametrize(("template", "flags"), [(None, []), (TOOLS, ["--raw-completions"])])
def test_completions_with_no_template(preparer, template, flags):
    prepare = preparer(template, bos=True, eos="<eos>")
    record = {"prompt": "Answer: Pa", "completion": "ris"}
    assert prepare.marked([record], *flags) == ["<bos>Answer: Pa«ris<eos>»"]
    assert "1 completion with no chat template" in prepare.log


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (None, chat("Q", "A"), "the model has no chat template"),
        (DEFAULT_SYSTEM, chat("Q", "A", tools=[{"name": "add"}]), 'ignores "tools"'),
        (DEFAULT_SYSTEM, {"messages": TOOL_MESSAGES}, 'ignores the "tool_calls" of message 2'),
        (
            TOOLS,
            {"prompt": [{"role": "developer", "content": "Q"}], "completion": "A"},
            'ignores the role "developer"',
        ),
        ("{{ raise_exception('Roles must alternate') }}", chat("Q", "A"), "Roles must alternate"),
        (DEFAULT_SYSTEM.replace("<end>", ""), chat("Q", "A"), "could not learn to stop"),
    ],
)
def test_refuses_what_the_template_cannot_say(preparer, template, record, cause):
    assert cause in preparer(template).refusal_of_last({"text": "Fine"}, record)


def test_every_length_limit_keeps_a_prefix_that_ends_in_a_trained_token(prepare):
    records = [chat("Q", "one two", "Q", "three four"), {"text": "x"}]
    whole, _ = prepare(records)
    for limit in range(whole.trained.index(True), len(whole.ids) + 1):
        *documents, _ = prepare(records, "--max-length", limit)
        kept = max((place + 1 for place in range(limit) if whole.trained[place]), default=0)
        expected = [(whole.ids[:kept], whole.trained[:kept])] if kept else []
        assert [(each.ids, each.trained) for each in documents] == expected
        assert ("truncated   1 record" in prepare.log) == (0 < kept < len(whole.ids))
        assert ("dropped     1 record whose prompt fills" in prepare.log) == (kept == 0)


def test_the_default_limit_fits_the_trainers_and_spares_text(prepare):
    records = [chat("Q", "z" * 3000), {"text": "z" * 3000}, chat("Q"), {"text": " "}]
    assert [len(document.ids) for document in prepare(records)] == [2049, 3001]
    assert f"2 records with no reply or text; the first is {prepare.folder}/data.jsonl:3" in (
        prepare.log
    )
    assert "kept whole  1 text" in prepare.log
    assert [len(document.ids) for document in prepare(records, "--truncate-text")] == [2049, 2049]
    assert "truncated   2 records" in prepare.log


def test_shows_samples_and_totals(prepare):
    first, second = prepare([chat("Q", "é日本"), chat("Q", "B")], "--show=1")
    assert f"{SYSTEM}{ASK}⟦é日本<end>⟧\n" in prepare.log
    assert "⟦B" not in prepare.log
    tokens, trained = len(first.ids + second.ids), sum(first.trained + second.trained)
    assert f"2 documents, {tokens} tokens, {trained} in the loss" in prepare.log


def test_a_variable_that_the_template_lacks_is_refused(preparer):
    refusal = preparer(THINKING).refusal([chat("Q", "A")], "--template-variable=enable_thinkng=0")
    assert 'has no "enable_thinkng"; it takes "enable_thinking"' in refusal


def test_empty_values_of_other_forms_are_passed_over(prepare):
    filler = {"messages": [], "prompt": "", "completion": "", "text": ""}
    records = [{"text": "T"}, PAIR]
    assert prepare.marked([filler | record for record in records]) == prepare.marked(records)


def test_an_empty_reply_is_trained_only_if_it_is_marked(prepare):
    marked = answered("", weight=1)
    assert prepare.marked([chat("Q", " "), marked]) == [f"{SYSTEM}{ASK}«<end>»"]
    assert "not trained 1 chat with an empty reply" in prepare.log
    assert "dropped     1 record with no reply" in prepare.log


@pytest.mark.parametrize(("template", "prompt"), [(TOOLS, ASK), (None, "Q")])
def test_a_records_mark_trains_its_empty_reply(preparer, template, prompt):
    empty = {"prompt": "Q", "completion": ""}
    assert preparer(template).marked([empty, empty | {"label": True}]) == [f"{prompt}«<end>»"]


def test_a_replys_mark_outweighs_its_records(prepare):
    record = chat("Q", "A", "Q", "B", weight=1)
    record["messages"][1]["weight"] = 0
    assert prepare.marked([record]) == [f"{SYSTEM}{ASK}A<end>\n{ASK}«B<end>»"]


@pytest.mark.parametrize("instruction", ["Add.", "Add.\n\n"])
def test_with_no_template_an_output_starts_on_its_own_line(preparer, instruction):
    record = {"instruction": instruction, "input": "", "output": "Five."}
    assert preparer(None).marked([record]) == ["Add.\n\n«Five.<end>»"]


@pytest.mark.parametrize(
    "reply",
    ["End with </think> and answer.", "Use <think>, </think>.", "<think>A</think>B</think>B"],
)
def test_a_stray_think_tag_is_text(preparer, reply):
    record = chat("Q", reply, "Q", "B")
    assert preparer(TOOLS).marked([record]) == [f"{ASK}«{reply}<end>»\n{ASK}«B<end>»"]
    record["messages"][1]["weight"] = 0
    refusal = preparer(THINKING).refusal([record])
    assert 'message 2 of "messages", as it takes its </think> for reasoning' in refusal


def test_a_reply_may_close_the_reasoning_that_its_prompt_opens(preparer):
    prepare = preparer(THINKING.replace("else '')", "else '<think>')"))
    assert prepare.marked([chat("Q", "hm</think>A", "Q", "so</think>B")]) == [
        f"{ASK}<think>«hm</think>A<end>»",
        f"{ASK}A<end>\n{ASK}<think>«so</think>B<end>»",
    ]
