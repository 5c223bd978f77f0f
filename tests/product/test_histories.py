"""A client sends its whole history with every turn, so nothing in one may be an error."""

import base64

import pytest
from harness import Server, user

NOTE = "[Left out, since it cannot be shown to you: "
PDF = base64.b64encode(b"%PDF-1.4\n").decode()
BITMAP = {"type": "image", "source": {"type": "base64", "media_type": "image/bmp", "data": "Qk0="}}
UNUSABLE = [
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
    {"type": "document", "source": {"type": "url", "url": "a.pdf"}},
    {"type": "input_file", "file_data": "data:application/pdf;base64," + PDF},
    {"type": "file", "file": {"file_id": "1"}},
    {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
    {"type": "image_url", "image_url": None},
    BITMAP,
]


def requests(part):
    """In each protocol, as a tool's final result and in an earlier message."""
    reply = {"role": "assistant", "content": "Yes."}
    yield "/v1/messages", {"messages": [user("a"), user([{"type": "tool_result", "content": [part]}])]}
    yield "/v1/chat/completions", {"messages": [user([part]), reply, user("b")]}
    yield "/v1/responses", {"input": [user("a"), {"type": "function_call_output", "output": [part]}]}


@pytest.mark.parametrize("part", UNUSABLE, ids=range(len(UNUSABLE)))
def test_what_cannot_be_shown_becomes_a_note(server, part):
    for path, body in requests(part):
        with server.open(path, {**body, "max_tokens": 1}) as response:
            assert response.status == 200, response.read()
            assert response.headers["Quern-Warning"].startswith("left out: ")
            assert response.headers["Quern-Warning"] in server.log()


def test_an_images_note_stands_in_its_place(server):
    def count(content):
        messages = [user(content), {"role": "assistant", "content": "Yes."}, user("b")]
        return server.post("/v1/messages/count_tokens", {"messages": messages})["input_tokens"]

    assert count(["See ", BITMAP, " here"]) == count(f"See {NOTE}an image] here")
    assert server.request("/v1/messages", {"messages": [user([BITMAP])]})[0] == 400


def test_an_old_image_needs_no_projector():
    with Server("-c", "512", "--no-mmproj", "--cache-disk", "0") as blind:
        for path, body in requests(BITMAP):
            assert blind.request(path, {**body, "max_tokens": 1})[0] == 200
        assert "--mmproj" in blind.log()


def test_documents_of_text_become_text(server):
    def shown(content):
        return server.post("/apply-template", {"messages": [user(content)]})["prompt"].split("user\n")[1].split("<|")[0]

    encoded = base64.b64encode("\ufeffé".encode()).decode()
    words = [{"type": "text", "text": "é"}]
    for part in [
        {"type": "document", "title": "T", "source": {"type": "text", "data": "é"}},
        {"type": "document", "title": "T", "source": {"type": "content", "content": words}},
        {"type": "document", "title": "T", "source": {"type": "base64", "data": encoded}},
        {"type": "search_result", "source": "T", "content": words},
        {"type": "file", "file": {"filename": "T", "file_data": "data:text/plain;base64," + encoded}},
    ]:
        assert shown([part]) == "T\né"
    assert shown(UNUSABLE[:1]) == NOTE + "a document that is not plain text]"
    assert shown("\ud83d 😀 \ude00\ud83d \\ud83d") == "\ufffd 😀 \ufffd\ufffd \\ud83d"
