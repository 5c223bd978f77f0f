#!/usr/bin/env python3
"""Render chat templates with Quern and with Jinja2, as transformers sets it up, and compare them byte for byte.

check_templates.py build/render_template TEMPLATE.jinja...
"""

import argparse
import functools
import itertools
import json
import subprocess
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Case = tuple[str, dict[str, Any]]


@functools.cache
def compiled(source: str) -> jinja2.Template:
    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    return environment.from_string(source)


def render_with_jinja2(source: str, variables: dict[str, Any]) -> str | None:
    try:
        given = {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None, **variables}
        return compiled(source).render(given)
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError):
        return None


def differences(program: Path, cases: list[Case]) -> list[tuple[Case, str | None, Any]]:
    """Each case on which the two differ, with Jinja2's result and Quern's. Two failures count as the same."""
    request = json.dumps([{"template": source, "variables": variables} for source, variables in cases])
    replies = json.loads(subprocess.run([program], input=request, capture_output=True, text=True, check=True).stdout)
    results = ((case, render_with_jinja2(*case), ours) for case, ours in zip(cases, replies, strict=True))
    return [(case, theirs, ours) for case, theirs, ours in results if theirs != ours.get("text")]


def conversations() -> Iterator[dict[str, Any]]:
    def said(role: str, content: Any, **more: Any) -> dict[str, Any]:
        return {"role": role, "content": content, **more}

    values = {"path": 'a "b"\n<é>', "limit": 12, "ratio": 1e-7, "all": True, "none": None, "list": [1.0, {"k": "v"}]}
    call = {"type": "function", "function": {"name": "read", "arguments": values}}
    properties = {"path": {"type": "string", "description": "A 'path' & <more> 中"}, "limit": {"enum": [1, 2.5]}}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    tool = {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": parameters}}
    system, question = said("system", " Be brief.\n"), said("user", "\u00a0Why? ")
    thought = said("assistant", "Because.", reasoning_content="\nHm.\n")
    calling = said("assistant", "", reasoning_content="Look.", tool_calls=[call])
    histories = [
        [question],
        [system, question, thought, question],
        [question, said("assistant", "<think>\nHm.\n</think>\n\nSo."), question, thought],
        [system, question, calling, said("tool", "one"), thought, question],
        [question, said("assistant", "First.", tool_calls=[call, call]), said("tool", "one"), said("tool", " two ")],
        [said("user", [{"type": "text", "text": "See"}, {"type": "image"}])],
        [question, system],
        [system],
    ]
    options: list[dict[str, Any]] = [
        {"add_generation_prompt": False},
        {},
        *({name: value} for name in ("enable_thinking", "preserve_thinking") for value in (True, False)),
        *({"reasoning_effort": effort} for effort in ("low", "medium", "high")),
    ]
    for messages, tools, option in itertools.product(histories, (None, [tool, tool]), options):
        yield {"messages": messages, "tools": tools, "add_generation_prompt": True, **option}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("templates", type=Path, nargs="+")
    arguments = parser.parse_args()
    failed = False
    for path in arguments.templates:
        cases = [(path.read_text(encoding="utf-8-sig"), variables) for variables in conversations()]
        found = differences(arguments.program, cases)
        print(f"{path.name}: {len(cases) - len(found)} of {len(cases)} conversations are the same")
        for _, theirs, ours in found[:1]:
            print(f"  Jinja2: {theirs!r}\n  Quern:  {ours.get('text', ours)!r}")
        failed = failed or bool(found)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
