"""The recursive grammars of custom tools, against the lark package."""

import itertools
import json
import random

import lark
import pytest
from test_schemas import PHRASES, follow, written

GRAMMARS = [
    'start: "(" start? ")"',
    'start: item*\nitem: /a+/ | "(" [item ("+" item)*] ")"',
    'start: start "+" term | term\nterm: term "a" | "a" | "(" start ")"',
    '?start: sum | atom\nsum: start "+" atom -> add\natom: "a" | "(" start ")"',
    'start: (start "+" | "(") "a"',
    'start: start? "a" | "(" ("+" | "(" start ")")~2..3',
    'start: "a" | "(" start~2',
    'start: "a".."b" | "(" start+ /\\)/ "+"~0..1',
]
TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("a+()", repeat=size)]


def tool(grammar):
    parameters = {"properties": {"input": {"type": "string", "x-lark": grammar}}, "required": ["input"]}
    return {"function": {"name": "f", "parameters": parameters}}


@pytest.mark.parametrize("grammar", GRAMMARS, ids=range(len(GRAMMARS)))
def test_the_texts_are_those_that_lark_parses(grammar):
    parser = lark.Lark(grammar, lexer="dynamic_complete")

    def parses(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    expected = [*map(parses, TEXTS)]
    assert any(expected)
    generator = random.Random(1)
    cases = [
        {
            "dialect": dialect,
            "tools": [tool(grammar)],
            "required": True,
            "texts": [written(dialect, "f", {"input": text}, generator) for text in TEXTS],
            "walks": 10,
            "phrases": [*PHRASES[dialect], "input", ")", '"}'],
        }
        for dialect in ("qwen_xml", "hermes_json")
    ]
    for result in follow(cases):
        assert result["warnings"] == []
        assert [text["admitted"] for text in result["texts"]] == expected
        inputs = [json.loads(call[1])["input"] for walk in result["walks"] for call in walk["calls"]]
        assert inputs and all(map(parses, inputs))


@pytest.mark.parametrize(
    "grammar",
    [GRAMMARS[3], 'start: term "+" start | term\nterm: atom "*" term | atom\natom: "a" | "(" start ")"'],
    ids=["through another rule", "directly"],
)
def test_alternatives_that_begin_alike_may_nest_deeply(grammar):
    text = written("hermes_json", "f", {"input": "(" * 100 + "a" + ")+a" * 100}, None)
    (result,) = follow([{"dialect": "hermes_json", "tools": [tool(grammar)], "required": True, "texts": [text]}])
    assert result["texts"][0]["admitted"] and result["warnings"] == []


def test_a_call_in_the_reasoning_counts_only_if_it_fits():
    texts = [written("hermes_json", "f", {"input": text}, None) for text in ("(())", "(()")]
    (result,) = follow([{"dialect": "hermes_json", "tools": [tool(GRAMMARS[0])], "reasoning": True, "texts": texts}])
    assert [len(text["calls"]) for text in result["texts"]] == [1, 0]


def test_left_recursion_behind_an_empty_part_is_named():
    (result,) = follow([{"tools": [tool('start: " "* start "a" | "b"')]}])
    assert result["warnings"] == ["not wholly enforced in the tools' schemas: x-lark"]
