"""What a release offers and stores, gathered by using it. Run as a program, it records that as a test's fixture:

QUERN_BUILD=FOLDER PYTHONPATH=tools python tests/product/released.py tests/fixtures/release-NUMBER
"""

import json
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import TINY, TOOLS, Server, quern, user
from mock_gpus import Machine

# A cache entry is tied to its model's path and time, so these are the same wherever the tests run.
MODEL = Path("/tmp/quern-released-model/tiny.gguf")
MODEL_TIME = 1_700_000_000

WORDS = "table river stone window"
SYSTEM = {"role": "system", "content": "Be brief and exact. " * 36}
STORED_REQUEST = [SYSTEM, user(f"Repeat: {WORDS}")]
# By the name of the folder that keeps the prompts.
STORING_FLAGS = {"no-drafter": ["--spec-type", "none"], "defaults": []}
PRESET_FLAGS = ["-c", 512, "-ctk", "q8_0", "--temp", 0.25, "--stop", "a # b", "--stop", "c", "--products", "bf16"]


def pinned_model():
    MODEL.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=MODEL.parent) as folder:
        copy = shutil.copy(TINY, folder)
        os.utime(copy, (MODEL_TIME, MODEL_TIME))
        os.replace(copy, MODEL)
    return MODEL


def cache_flags(folder):
    return ["-t", 1, "-c", 1024, "--temp", 0, "--cache-dir", folder / "prompts", "--slot-save-path", folder]


def flags():
    """For each command, each spelling of a flag, and whether a value follows it."""
    found = {}
    for command in re.findall(r"^  (\w+)  +[A-Z]", quern("--help").stdout, re.MULTILINE):
        found[command] = {}
        text = quern(command, "--help").stdout
        for spellings, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( [^ \n])?", text, re.MULTILINE):
            found[command] |= dict.fromkeys(spellings.split(", "), bool(value))
        for negations in re.findall(r"((?:-[\w-]+, )*-[\w-]+) turns it off", " ".join(text.split())):
            found[command] |= dict.fromkeys(negations.split(", "), False)
    return found


def settings_page():
    """The variables, and those flags of llama-server that do not stop the start."""
    page = quern("serve", "--help-markdown").stdout
    accepted = page.partition("## Other flags")[2].partition("Refused")[0]
    return sorted(set(re.findall(r"\b[A-Z]+_[A-Z_]+\b", page))), re.findall(r"(?<=[` ])-[\w-]+", accepted)


def fields_of(value, path=""):
    """Each leaf as `a.b[].c: number`. A null says nothing of its type."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields_of(item, f"{path}.{key}".lstrip("."))}
    if isinstance(value, list):
        return {path, *(field for item in value for field in fields_of(item, path + "[]"))} - {""}
    kind = {bool: "boolean", int: "number", float: "number", str: "string"}.get(type(value))
    return {path, f"{path}: {kind}"} if kind else {path}


def answers(folder):
    """The JSON of the routes and commands. It needs a history with two runs."""
    hello, read = [user("Hello")], [user("Read 5 lines of src/main.py")]
    function = TOOLS[0]["function"]
    generating = {
        "/v1/chat/completions": [
            {"messages": hello, "logprobs": True, "top_logprobs": 2},
            {"messages": read, "tools": TOOLS, "stream_options": {"include_usage": True}},
        ],
        "/v1/messages": [
            {"messages": hello, "max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"messages": read, "max_tokens": 99, "tools": [{**function, "input_schema": function["parameters"]}]},
        ],
        "/v1/responses": [{"input": hello}, {"input": read, "tools": [{"type": "function", **function}]}],
        "/v1/completions": [{"prompt": "import os", "max_tokens": 2, "logprobs": 1}],
        "/completion": [{"prompt": "import os", "n_predict": 2, "n_probs": 1}],
    }
    others = {
        "/slots/0?action=save": {"filename": "fields.bin"},
        "/slots/0?action=restore": {"filename": "fields.bin"},
        "/slots/0?action=erase": {},
        "/v1/messages/count_tokens": {"messages": hello},
        "/v1/embeddings": {"input": "Hello"},
        "/tokenize": {"content": "Hello", "with_pieces": True},
        "/detokenize": {"tokens": [5]},
        "/apply-template": {"messages": hello},
        **dict.fromkeys(["/health", "/v1/models", "/props", "/slots", "/no-such-route"]),
        **{f"/api/{route}": {} for route in ("state", "monitor", "settings", "presets", "history", "jobs", "devices")},
        "/api/fit": {"choices": {"model": str(MODEL), "device": "CPU"}},
        "/api/history/compare": {"first": 1, "second": 2},
    }
    found = {}
    with Server(*cache_flags(folder), "-np", 1, "--cache-disk", 0, "--spec-draft-n-min", 1, model=MODEL) as server:
        for route, bodies in generating.items():
            found[route] = [server.post(route, body) for body in bodies]
            found[f"{route}, streamed"] = [event for body in bodies for event in server.events(route, body)]
        found |= {route: [server.request(route, body)[1]] for route, body in others.items()}
    model = ["-m", MODEL, "-dev", "CPU"]
    for command in (
        ["fit", *model],
        ["bench", *model, "-p", 8, "-n", 2, "-r", 1],
        ["doctor", "--quick", "-dev", "CPU"],
    ):
        found[command[0]] = [json.loads(quern(*command, "-o", "json").stdout)]
    return found


def fields(folder):
    return {name: sorted(set().union(*map(fields_of, values))) for name, values in answers(folder).items()}


def store(folder):
    """Fills the folder with what a user's would hold, and returns what the release then shows of it."""
    model = pinned_model()
    quern("presets", "save", "coding", "-m", model, *PRESET_FLAGS, check=True)
    for _ in range(2):
        quern("bench", "--lane", "64+8", "-r", 2, "-m", model, "-dev", "CPU", "-t", 1, check=True)
    shown = {"presets": quern("presets").stdout, "history": quern("history", "-o", "jsonl").stdout, "slots": {}}
    for name, more in STORING_FLAGS.items():
        (folder / name).mkdir()
        with Server(*cache_flags(folder / name), *more, "-np", 1, model=model) as server:
            server.chat(STORED_REQUEST, max_tokens=1)
            shown["slots"][name] = server.post("/slots/0?action=save", {"filename": "slot.bin"})["n_saved"]
            prompt = server.post("/apply-template", {"messages": STORED_REQUEST})["prompt"]
            first = server.post("/completion", {"prompt": prompt, "n_predict": 1, "return_tokens": True})
            shown["first_tokens"] = first["tokens"]
    with tempfile.TemporaryDirectory() as programs:
        machine = Machine(Path(programs))
        machine.plug_in("HIP0", fault={"operation": "DeltaNet", "family": 3})
        machine.greet("-n", 1)
    return shown


def pack(folder, path):
    """A state takes 2.5 MB, so only the disk tier's entries that the slot has too are kept. They pack as one."""
    for name in STORING_FLAGS:
        slot = (folder / name / "slot.bin").read_bytes()
        for entry in (folder / name / "prompts").iterdir():
            if entry.read_bytes() not in slot:
                entry.unlink()
    far_reaching = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 24}]
    with lzma.open(path, "wb", filters=far_reaching) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for part in sorted(folder.iterdir()):
            archive.add(part, part.name)


def record(destination):
    destination.mkdir()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"XDG_CONFIG_HOME": f"{folder}/config", "XDG_CACHE_HOME": f"{folder}/cache", "HF_HOME": name}
        shown = store(folder)
        pack(folder, destination / "stored.tar.xz")
        variables, foreign_flags = settings_page()
        offered = {"flags": flags(), "foreign_flags": foreign_flags, "variables": variables, "fields": fields(folder)}
    for file, contents in (("shown.json", shown), ("offered.json", offered)):
        (destination / file).write_text(json.dumps(contents, indent=0) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
