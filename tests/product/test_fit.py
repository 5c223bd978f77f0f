"""`quern fit` on the published shapes, and the server's memory against its plan."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import GREETING, ROOT, TINY, Server, error_line, quern, user

MIB = 1 << 20


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")

    def model(shape, mix):
        path = folder / f"{shape}-{mix}.gguf"
        if not path.exists():
            subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", shape, mix, path, "--hollow"], check=True)
        return path

    return model


def plan(model, *flags):
    result = quern("fit", "-m", model, "-o", "json", *flags)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    for device in found["devices"]:
        assert sum(device["breakdown"].values()) == device["planned_bytes"] <= device["budget_bytes"]
    return found


def test_a_large_card_gets_everything(hollow):
    found = plan(hollow("27b", "q4_k_m"), "--card", 81920)
    assert (found["n_ctx"], found["type_k"], found["drafter"]) == (262144, "f16", "draft-mtp")
    # Seventeen attention layers, with the MTP one, of four heads.
    assert found["devices"][0]["breakdown"]["kv_cache"] == (262144 + 64) * 17 * 2 * 4 * 256 * 2


def test_a_small_file_stays_on_a_card_of_16_gb(hollow):
    found = plan(hollow("27b", "q3_k_s"), "--card", 16384)
    assert found["n_ctx"] >= 49152
    assert (found["type_k"], found["type_v"], found["host_feed_forward_layers"]) == ("q8_0", "q8_0", 0)


def test_no_more_is_offloaded_than_must_be(hollow):
    model = hollow("35b-a3b", "q4_k_m")
    found = plan(model, "--card", 18000)
    layers = found["host_feed_forward_layers"]
    assert 0 < layers < 40 and found["n_ctx"] >= 32768 and found["host_mixer_layers"] == 0
    flags = ["--card", 18000, "-c", 32768, "-ub", 2048, "--spec-type", "draft-mtp"]
    assert plan(model, *flags, "-ncmoe", layers)["devices"][1]["breakdown"]["host_weights"] > layers * 400 * MIB
    assert "keep weights on the host" in error_line("fit", "-m", model, *flags, "-ncmoe", layers - 1)


def test_flags_are_kept_or_refused_with_what_fits(hollow):
    flags = ["-m", hollow("27b", "q4_0"), "--card", 24576, "-ngl", 99, "-ctk", "f16", "-ctv", "f16"]
    refusal = error_line("fit", *flags, "-c", 150000)
    assert "-ctk q8_0 -ctv q8_0" in refusal
    most = int(refusal.split("; -c ")[1].split()[0])
    found = plan(*flags[1:], "-c", most)
    assert (found["n_ctx"], found["type_k"], found["host_feed_forward_layers"]) == (most, "f16", 0)
    error_line("fit", *flags, "-c", most + 1)


def test_the_margin_and_the_limit(hollow):
    def budget(*flags):
        return plan(hollow("9b", "q4_0"), "--card", 16384, *flags)["devices"][0]["budget_bytes"] // MIB

    assert budget() == 16384 - 256
    assert budget("--fit-target", 3000) == 16384 - 3000
    assert budget("--memory-limit", 9000) == 9000


def test_cards_are_lined_up_as_the_server_would(hollow):
    def budgets(*flags):
        found = plan(hollow("9b", "q4_0"), "--card", "16000,20000", "--fit-target", "1000,2000", *flags)
        return [(device["name"], device["budget_bytes"] // MIB) for device in found["devices"][:-1]]

    assert budgets() == [("Card0", 15000), ("Card1", 18000)]
    assert budgets("-mg", 0) == [("Card1", 18000), ("Card0", 15000)]
    assert budgets("-sm", "none", "-mg", 1) == budgets("-ts", "0,1") == [("Card1", 18000)]
    assert budgets("-ngl", 0) == []


@pytest.mark.parametrize(("shape", "mix", "card"), [("35b-a3b", "q4_k_m", 5632), ("27b", "q4_0", 12288)])
def test_drafts_and_large_batches_go_before_a_context_is_refused(hollow, shape, mix, card):
    found = plan(hollow(shape, mix), "--card", card, "-c", 262144)
    assert found["n_ctx"] == 262144 and found["host_feed_forward_layers"] > 0


def test_the_largest_context_is_refused_like_any_other(hollow):
    assert "; -c " in error_line("fit", "-m", hollow("9b", "q4_0"), "--card", 16384, "-c", 2**31 - 1)


def test_a_flag_without_effect_is_named():
    assert any("-ngl" in reason for reason in plan(TINY, "-dev", "CPU", "-ngl", 1)["reasons"])


def test_the_server_refuses_before_it_reads_a_weight(hollow):
    assert "try a smaller file" in error_line(
        "serve", "-m", hollow("27b", "q4_0"), "-dev", "CPU", "--memory-limit", 4096
    )


@pytest.mark.parametrize("mode", ["--mmap", "--no-mmap"])
def test_resident_memory_at_a_full_context_is_within_the_plan(mode):
    flags = ["-dev", "CPU", "--memory-limit", 160, "-c", 4096, "--cache-disk", 0, mode]
    planned = plan(TINY, *flags)["devices"][0]["planned_bytes"]
    assert planned <= 160 * MIB
    with Server(*flags, "--temp", 0) as server:
        for token in (5, 6):
            server.post("/completion", {"prompt": [token] * 4090, "n_predict": 4})
        assert server.chat([user("Hello")])["choices"][0]["message"]["content"] == GREETING
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < planned + 100e6


def test_mlock_locks_the_model_or_says_why_not():
    try:
        with Server("--mlock", "-c", 256, "-np", 1, "--cache-disk", 0) as server:
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(status.split("VmLck:")[1].split()[0]) * 1024 > TINY.stat().st_size
    except RuntimeError as refusal:
        assert "ulimit -l" in str(refusal)


@pytest.mark.parametrize(
    "patterns, layers",
    [
        (["exps=CPU"], 40),
        ([".ffn_.*_exps.=CPU"], 40),
        ([".ffn_(up|down)_exps.=CPU"], 28),
        ([r"blk\.(1[0-9]|[23][0-9])\.ffn_.*_exps\.=CPU"], 30),
        ([r"blk\.[0-4]\.ffn_.*=CUDA0,blk\.[5-7]\.=CUDA0", r"blk\.[0-3]?[0-9]\..*exps=CUDA_Host"], 32),
    ],
)
def test_override_patterns_keep_experts_on_the_host(hollow, patterns, layers):
    flags = [hollow("35b-a3b", "q4_k_m"), "--card", 16384, "-ngl", 99]
    found = plan(*flags, *(word for pattern in patterns for word in ("-ot", pattern)))
    assert found["host_feed_forward_layers"] == layers
    assert found["devices"][0]["breakdown"] == plan(*flags, "-ncmoe", layers)["devices"][0]["breakdown"]


def test_override_patterns_keep_dense_matrices_on_the_host(hollow):
    flags = [hollow("27b", "q4_k_m"), "--card", 16384, "-ngl", 99]
    assert plan(*flags, "-ot", r"blk\.[1-3][0-9]\.ffn_(up|gate|down)=CPU")["host_feed_forward_layers"] == 30
    assert plan(*flags, "-ncffn", 30)["host_feed_forward_layers"] == 30
    result = quern("fit", "-m", *flags, "-ot", "exps=CPU,attn_q=CPU")
    assert "-ot has no effect" in result.stderr and "attn_q" in result.stderr
