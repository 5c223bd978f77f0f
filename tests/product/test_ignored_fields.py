"""Release 0.1.0 ignored these fields, so a form of them that cannot be used gets a warning, not an error."""

import pytest
from harness import TOOLS, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
NOTHING = {"type": "integer", "minimum": 5, "maximum": 1}
UNCALLABLE = {"name": "f", "input_schema": {"properties": {"a": NOTHING}, "required": ["a"]}}


def allowing(**fields):
    return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": fields}}


CASES = [
    (CHAT, {"reasoning_format": "parsed"}, "'reasoning_format'"),
    (CHAT, {"reasoning_format": False}, "'reasoning_format'"),
    (CHAT, {"add_generation_prompt": 1}, "'add_generation_prompt'"),
    (CHAT, {"tools": [{"type": "custom"}]}, "'name'"),
    (CHAT, allowing(mode="any"), "'tool_choice'"),
    (CHAT, allowing(mode="auto", tools="read_file"), "'tools'"),
    (CHAT, allowing(mode="required", tools=[{"type": "web_search"}]), "'allowed_tools'"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "tool", "function": {"name": "read_file"}}}, ""),
    (CHAT, {"json_schema": NOTHING}, "no value fits"),
    (MESSAGES, {"tools": [UNCALLABLE], "tool_choice": {"type": "any"}}, "no value fits"),
    (MESSAGES, {"tools": [{"description": "nameless"}]}, "'name'"),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": {}, "defer_loading": "yes"}]}, "'defer_loading'"),
    (MESSAGES, {"messages": [user([{"type": "tool_reference"}])]}, "'tool_reference'"),
    (RESPONSES, {"tools": [{"type": "custom", "name": "f", "format": "text"}]}, ""),
    (RESPONSES, {"input": [user("Hello"), {"type": "tool_search_output", "tools": [{}]}]}, "'name'"),
]


@pytest.mark.parametrize(("path", "fields", "named"), CASES, ids=range(len(CASES)))
def test_the_request_is_answered(server, path, fields, named):
    with server.open(path, {"messages": [user("Hello")], "input": "Hello", "max_tokens": 1, **fields}) as response:
        assert response.status == 200, response.read()
        warning = response.headers.get("Quern-Warning", "")
        assert named in warning if named else not warning
