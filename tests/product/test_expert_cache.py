"""The GPU's cache of experts: its plan for the 35B, and a server on a simulated GPU."""

import re
import subprocess
import sys
import time

import gguf
import gguf_files
import pytest
from harness import EXPECTED, MIXTURE, ROOT, error_line, quern, simulated_server
from test_fit import MIB, plan


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("hollow") / "35b.gguf"
    # With all its layers, the plan would need a host with 19 GB free.
    flags = "--hollow --layers 16".split()
    subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", "35b-a3b", "q4_k_m", path, *flags], check=True)
    return path


def cached_percent(model, *flags):
    result = quern("fit", "-m", model, *flags)
    assert result.returncode == 0, result.stderr
    found = re.search(r"a cache of (\d+)% of them", result.stdout)
    return found and int(found[1])


def test_the_cache_takes_what_the_context_leaves(large):
    found = plan(large, "--card", "6G", "--expert-cache", "on")
    card, host = found["devices"]
    assert found["n_ctx"] >= 32768 and card["budget_bytes"] - card["planned_bytes"] < 100 * MIB
    # The MTP layer's stay on the card.
    experts = [t for t in gguf.GGUFReader(large).tensors if "exps" in t.name and "blk.16." not in t.name]
    assert host["breakdown"]["host_weights"] == sum(tensor.n_bytes for tensor in experts)
    share = cached_percent(large, "--card", "6G", "--expert-cache", "ON")
    flags = ["--card", "6G", "-c", 32768, "-ub", 2048, "--spec-type", "draft-mtp"]
    assert cached_percent(large, *flags, "--expert-cache", f"{share - 1}%") == share - 1
    assert "to give" in error_line("fit", "-m", large, *flags, "--expert-cache", f"{share + 2}%")


@pytest.mark.parametrize(
    "flags", ["--card 6G --expert-cache off", "--card 6G --expert-cache on -ncmoe 14", "--card 80G --expert-cache on"]
)
def test_there_is_no_cache_where_none_is_wanted_or_needed(large, flags):
    assert cached_percent(large, *flags.split()) is None


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--expert-cache 40", "such as 40%"),
        ("--expert-cache 0%", "--expert-cache"),
        ("--card 6G --expert-cache 40% -ncmoe 3", "cannot go with"),
        ("--card 12G,12G --expert-cache 40% -sm tensor", "-sm tensor keeps no weights on the host"),
    ],
)
def test_bad_flags_are_named(large, flags, cause):
    assert cause in error_line("fit", "-m", large, *flags.split())


def counted(server, what):
    return int(
        re.search(rf"^quern:expert_cache_{what}_total (\d+)", server.open("/metrics").read().decode(), re.MULTILINE)[1]
    )


def mixture_with_one_cache(folder):
    """In one type, the two layers share a cache, which can then be too small for both."""
    keys, tensors = gguf_files.read(MIXTURE)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name in [name for name in tensors if "down_exps" in name]:
        tensors[name] = gguf.quantize(gguf.dequantize(*tensors[name]), q8_0), q8_0
    return gguf_files.write(folder / "m.gguf", keys, tensors)


def test_a_reply_keeps_its_bits_and_the_metrics_count_its_experts(tmp_path):
    model = mixture_with_one_cache(tmp_path)
    generated, layers, used = 6, 2, 3
    request = {"prompt": EXPECTED["moe"][1]["tokens"][:24], "n_predict": generated, "n_probs": 4, "temperature": 0}
    replies = []
    # A raw prompt leaves its last token to a decode step, so there is one for each generated token.
    for cache, needed in ("off", 0), ("50%", generated * layers * used):
        with simulated_server(tmp_path, model, "-c", 256, "--spec-type", "none", "--expert-cache", cache) as server:
            replies.append(server.post("/completion", {**request, "ignore_eos": True})["completion_probabilities"])
            # The counts are read once the reply has gone.
            deadline = time.monotonic() + 20
            while counted(server, "hits") + counted(server, "misses") < needed and time.monotonic() < deadline:
                time.sleep(0.05)
            hits, misses = counted(server, "hits"), counted(server, "misses")
    assert replies[0] == replies[1]
    assert hits > 0 and misses > 0 and hits + misses == needed
