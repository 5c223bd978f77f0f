#!/usr/bin/env python3
"""Measure the server's figures in docs/performance.md, over HTTP.

    server_figures.py build/quern MODEL.gguf

The model should be a synthetic one, whose vocabulary makes each byte of text a token.
"""

import argparse
import random
import statistics
import string
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import Server

CHAT = "/v1/chat/completions"
GENERATOR = random.Random(1)


def message(role: str, size: int) -> dict[str, str]:
    return {"role": role, "content": "".join(GENERATOR.choices(string.ascii_lowercase + "    (),.\n", k=size))}


def conversation(size: int) -> list[dict[str, str]]:
    turns = [message("assistant" if i % 2 else "user", size // 100) for i in range(91)]
    return [message("system", size * 9 // 100), *turns]


def timed(server: Server, path: str, body: dict[str, Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = server.post(path, body)
    return time.perf_counter() - start, answer


def decode_rate(server: Server, streams: int, **fields: Any) -> float:
    body = {"prompt": [1], "n_predict": 256, "ignore_eos": True, "cache_prompt": False, **fields}
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        replies = list(pool.map(lambda _: server.post("/completion", body), range(streams)))
    return float(sum(reply["tokens_predicted"] for reply in replies) / (time.perf_counter() - start))


def print_constraint_costs(program: Path, flags: list[str]) -> None:
    """Random weights never end a call whose array needs 999 items, so each of its tokens has a mask."""
    lines = {"type": "array", "items": {"type": "string"}, "minItems": 999}
    parameters = {"type": "object", "properties": {"lines": lines}, "required": ["lines"]}
    tools = [{"type": "function", "function": {"name": f"tool_{i}", "parameters": parameters}} for i in range(30)]
    template = "{# <tool_call> #}{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson }}"
    body = {"messages": [message("user", 50)], "tools": tools, "max_tokens": 200, "ignore_eos": True, "seed": 1}
    with Server(program, [*flags, "--chat-template", template]) as server:
        for choice in ("none", "auto", "required"):
            rates = [server.post(CHAT, {**body, "tool_choice": choice})["timings"] for _ in range(2)]
            first, second = (f"{timings['predicted_per_second']:.1f}" for timings in rates)
            print(f"  30 tools, tool_choice {choice}: {first} tokens/s, and {second} the second time")


def prefill_cold(server: Server, messages: list[dict[str, str]]) -> None:
    server.post(CHAT, {"messages": [message("user", 8192)], "max_tokens": 1, "cache_prompt": False})
    seconds, reply = timed(server, CHAT, {"messages": messages, "max_tokens": 1})
    print(f"  {reply['timings']['prompt_n']} cold tokens: {seconds:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("model")
    arguments = parser.parse_args()
    flags = ["-m", arguments.model, *"-ctk q8_0 -ctv q8_0 -c 131072 --spec-type none".split()]
    messages = conversation(60000)
    with Server(arguments.program, [*flags, "--cache-ram", "0", "--ctx-checkpoints", "0"]) as server:
        print("no cache")
        prefill_cold(server, messages)
    with tempfile.TemporaryDirectory() as folder, Server(arguments.program, [*flags, "--cache-dir", folder]) as server:
        print("every tier")
        prefill_cold(server, messages)
        for pause in (0, 0, 0, 0, 0.5, 0.5, 0.5, 0.5):
            time.sleep(pause)
            messages += [message("assistant", 20), message("user", 160)]
            seconds, reply = timed(server, CHAT, {"messages": messages, "max_tokens": 1})
            print(f"  a turn of {reply['timings']['prompt_n']} tokens, {pause} s later: {seconds * 1e3:.0f} ms")
        counts = [timed(server, "/v1/messages/count_tokens", {"messages": conversation(100000)}) for _ in range(5)]
        middle = statistics.median(seconds for seconds, _ in counts)
        print(f"templating and tokenising {counts[0][1]['input_tokens']} new tokens: {middle * 1e3:.0f} ms")
        decode_rate(server, 8, n_predict=8)
        print(f"1 stream: {decode_rate(server, 1):.1f} tokens/s; 8 streams: {decode_rate(server, 8):.1f}")
        schema = {"type": "array", "items": {"type": "string", "maxLength": 200}, "minItems": 999}
        print(f"1 stream under a JSON schema: {decode_rate(server, 1, json_schema=schema):.1f} tokens/s")
    for speculation in ("--spec-type none", "--spec-type draft-mtp --draft-min 7 --draft-max 7"):
        print(speculation)
        print_constraint_costs(arguments.program, ["-m", arguments.model, "-c", "16384", *speculation.split()])


if __name__ == "__main__":
    main()
