"""Through the server, speculation changes nothing but the timings."""

import pytest
from harness import EXPECTED, TINY, TOOLS, Server, error_line, user

RENAME = EXPECTED["chat"][6]["messages"]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "string"}}}}
REQUESTS = [
    (RENAME, {}),
    (RENAME, {"stop": ["amount"]}),
    (RENAME, {"max_tokens": 9}),
    (RENAME, {"temperature": 1.5, "seed": 3, "presence_penalty": 1.5, "max_tokens": 40}),
    (RENAME, {"response_format": SCHEMA, "max_tokens": 40}),
    ([user("Read table.txt and index.md")], {"tools": TOOLS}),
    ([user("Hello")], {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40}),
]


def replies(*flags):
    with Server("--temp", 0, "-c", 2048, "--cache-disk", 0, "--no-cache-prompt", *flags) as server:
        return [server.chat(messages, logprobs=True, top_logprobs=2, **fields) for messages, fields in REQUESTS]


def substance(reply):
    for call in reply["choices"][0]["message"].get("tool_calls", []):
        call.pop("id", None)
    return reply["choices"], reply["usage"]


@pytest.fixture(scope="module")
def plain():
    return replies("--spec-type", "none")


@pytest.mark.parametrize("flags", [[], ["--spec-type", "Draft-MTP"], ["--spec-type", "ngram-mod"], ["-md", TINY]])
def test_replies_are_those_of_plain_decoding(plain, flags):
    drafted = replies(*flags, "--spec-draft-n-min", 3, "--spec-draft-n-max", 6)
    assert list(map(substance, drafted)) == list(map(substance, plain))
    assert plain[0]["timings"]["draft_n"] == 0
    assert 0 < drafted[0]["timings"]["draft_n_accepted"] <= drafted[0]["timings"]["draft_n"]


def test_an_unknown_type_is_refused():
    assert "draft-mtp" in error_line("serve", "-m", TINY, "--spec-type", "draft-wrong")
