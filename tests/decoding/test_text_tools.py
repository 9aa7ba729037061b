"""A tool's text is held to the caller's grammar, however a chat format spells strings."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layaway.client.requests import build_request
from layaway.shared import limits
from layaway.shared.errors import InvalidArgument
from layaway.worker.api import wire
from layaway.worker.grammar.escaping import json_escaped
from layaway.worker.grammar.lark import LarkRules
from layaway.worker.grammar.probes import matches
from layaway.worker.grammar.text_grammar import TextGrammar
from tests.support.chat_formats import TEMPLATES, made_calls, speaker

EDITS = r"""
start: "BEGIN" LF change+ "END"i LF?
?change: ("+" | "-") /(.*)/ LF -> line  // A comment, with a "quote.
    | "@" "0".."9" ~ 1..3 EOL
%import common.LF
%import common.NEWLINE -> EOL
"""
LISTS = r"""
start: "(" (start | WORD | ESCAPED_STRING)* ")"
%import common (ESCAPED_STRING, WORD, WS)
%ignore WS
"""
CASES = [
    ({"lark": EDITS}, 'BEGIN\n+print("é\\t")\n@12\n-\t<b>\nEnd\n', "BEGIN\n*x\nEND"),
    ({"lark": LISTS}, '("a\\"b"\n ( ) c)', '("a" 1)'),
    ({"regex": r"[\s\S]*;"}, 'a "b"\n</c>;', "a"),
    ({"regex": r'^"\d+/\d"$'}, '"12/3"', "12/3"),
]


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize(("grammar", "good", "bad"), CASES)
def test_every_format_lets_a_valid_text_through_and_stops_another(family, grammar, good, bad):
    model, tools = speaker(family), [{"name": "f", "text_input": grammar}]
    thought = "a" if model.replies.format.thinks else ""

    def attempt(text):
        turn = model.turn("", thought, [("f", {"input": text})])
        return model.say(turn, tools=tools, max_tokens=len(turn) + 10).result

    assert made_calls(attempt(good)) == [("f", {"input": good})]
    assert [call.arguments for call in attempt(bad).tool_calls] != [json.dumps({"input": bad})]


def test_without_a_grammar_any_text_goes_and_with_one_the_model_is_shown_it():
    model = speaker("hermes")
    turn = model.turn(calls=[("f", {"input": "any\n"})])
    result = model.say(turn, tools=[{"name": "f", "text_input": {}}]).result
    assert made_calls(result) == [("f", {"input": "any\n"})]
    request = build_request("Hi", tools=[{"name": "f", "text_input": {"regex": "ab+c"}}])
    prompt = model.replies.render(
        wire.read_messages(request.messages), wire.read_tools(request.tools)
    )
    assert "ab+c" in prompt.text


ATOMS = [*'an".', r"\\", r"\n", r"\s", r"\W", r"\x01", '[^"a]', r"[]\\]", "(?s:.)", "(?i:n|\t)"]
REGEXES = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.tuples(inner, inner).map("".join)
        | st.tuples(inner, inner).map("({0[0]}|{0[1]})".format)
        | inner.map("({})*".format)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(regex=REGEXES, texts=st.lists(st.text('anN"\\\n\t\x01]é', max_size=3), min_size=8))
def test_an_escaped_regex_takes_the_json_of_just_the_texts_that_the_regex_takes(regex, texts):
    grammar = f'start: /"{json_escaped(regex)}"/'
    for text in texts:
        wanted = re.fullmatch(regex, text) is not None
        assert matches(grammar, json.dumps(text, ensure_ascii=False)) == wanted


@pytest.mark.parametrize("spelling", ['"\n"', r'"\N"', '"""'])
def test_a_string_that_isnt_json_is_never_allowed(spelling):
    rules = LarkRules()
    start = TextGrammar("start: /.*/si").in_json(rules)
    assert matches(rules.text(start), r'"\n\""')
    assert not matches(rules.text(start), spelling)


DOUBLING = "start: A40\nA0: /ab/\n" + "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(40))


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({"text_input": {"lark": "start: missing"}}, "missing"),
        ({"text_input": {"lark": 'other: "a"'}}, "start"),
        ({"text_input": {"lark": "start: <|im_end|>"}}, "isn't supported"),
        ({"text_input": {"lark": "%import common.NOPE"}}, "NOPE"),
        ({"text_input": {"lark": r'start: "\q"'}}, "wrong escape"),
        ({"text_input": {"lark": "start: /a b/x"}}, "flag x"),
        ({"text_input": {"lark": "start: /a)|(b/"}}, "the tool 'f'"),
        ({"text_input": {"lark": "start: " + '("a")' * 600}}, "the limit is 512"),
        ({"text_input": {"lark": DOUBLING}}, "65536 characters"),
        ({"text_input": {"regex": "("}}, "the tool 'f'"),
        ({"text_input": {"regex": "a" * limits.TEXT_GRAMMARS_BYTES}}, "the limit is 65536"),
        ({"text_input": {}, "parameters": "{}"}, "both"),
    ],
)
def test_a_wrong_or_huge_grammar_is_refused_with_its_cause(tool, message):
    with pytest.raises(InvalidArgument, match=message):
        speaker("hermes").say("", tools=[{"name": "f", **tool}])


def test_rules_that_would_be_huge_as_one_lexeme_stay_rules():
    rules = LarkRules()
    start = TextGrammar(DOUBLING.lower().replace("a40\n", 'a40 | "x"\n', 1)).in_json(rules)
    assert matches(rules.text(start), '"x"')
