"""A template's variable reaches it with the meaning that it was given, or is refused."""

import pytest

from chat_models import ASK, DEFAULT_SYSTEM, SYSTEM, THINKING
from preparing import chat


def given(**variables):
    return [chat("Q", "A", chat_template_kwargs=variables)]


@pytest.mark.parametrize(
    ("opening", "name"),
    [
        ("", "system"),
        ("", "content"),
        ("", "m"),
        ("", "messages"),
        ("", "add_generation_prompt"),
        ("{# mood #}", "mood"),
        ("{% set mood = '' %}{{ mood }}", "mood"),
        ("{% if messages %}{% set mood = '' %}{{ mood }}{% endif %}", "mood"),
        ("{% if tools %}{% set x = 1 %}{% else %}{% set x = '' %}{% endif %}{{ x }}", "x"),
        ("{% macro show(mood) %}{{ mood }}{% endmacro %}", "mood"),
        ("{{ max_length }}", "max_length"),
    ],
)
def test_a_word_of_the_template_is_not_a_variable(preparer, opening, name):
    prepare, cause = preparer(opening + DEFAULT_SYSTEM), f'the chat template has no "{name}"'
    assert f'1: "chat_template_kwargs": {cause}' in prepare.refusal(given(**{name: "French"}))
    flag = f"--template-variable={name}=French"
    assert f"--template-variable: {cause}" in prepare.refusal([chat("Q", "A")], flag)


@pytest.mark.parametrize(
    "opening",
    [
        "{{ mood }}",
        "{% if mood is not defined %}{% set mood = 'sad' %}{% endif %}{{ mood }}",
        "{% set mood = mood | default('sad') %}{{ mood }}",
        "{% for m in messages %}{% set mood = 'sad' %}{% break %}{% endfor %}{{ mood or '' }}",
        "{%- generation -%}{{ mood }}{%- endgeneration %}",
        "{{ 'glad' if mood == 'glad' else raise_exception('No') if mood }}",
    ],
)
def test_a_variable_is_used_however_it_is_read(preparer, opening):
    marked = preparer(opening + DEFAULT_SYSTEM).marked(given(mood="glad"))
    assert marked == [f"glad{SYSTEM}{ASK}«A<end>»"]


@pytest.mark.parametrize("value", ["false", "no", 0])
@pytest.mark.parametrize("test", ["on is false", "on is defined and not on", "on == false", "on"])
def test_a_switch_takes_only_true_or_false(preparer, test, value):
    prepare = preparer(THINKING.replace("enable_thinking is false", test))
    assert '"on" must be true or false' in prepare.refusal(given(on=value))


def test_false_in_quotes_is_ambiguous_for_any_variable(preparer):
    prepare = preparer("{% set thinks = on %}" + DEFAULT_SYSTEM)
    assert 'with no quotes, not "False"' in prepare.refusal(given(on="False"))


def test_a_null_variable_is_absent(preparer):
    flag = "--template-variable=enable_thinking=false"
    marked = preparer(THINKING).marked(given(enable_thinking=None, mood=None), flag)
    assert marked == [f"{ASK}<think></think>«A<end>»"]
