"""`quern fit` on the published shapes, and the server's memory against its plan."""

import json
import mmap
from pathlib import Path

import gguf
import gguf_files
import pytest
from harness import GREETING, MIXTURE, TINY, Server, error_line, quern, user

MIB = 1 << 20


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


@pytest.mark.parametrize(
    ("card", "mebibytes", "description"),
    [
        *((size, 16384, "a card of that size") for size in ("16G", "16gb", "16 GiB", "16384MiB")),
        ("11.5G", 11776, "a card of that size"),
        ("4090", 4090, "a card of that size"),
        *((name, 24576, "NVIDIA GeForce RTX 4090 24 GB") for name in ("rtx4090", "NVIDIA GeForce RTX 4090")),
        ("5060ti", 16384, "NVIDIA GeForce RTX 5060 Ti 16 GB"),
        ("rtx-5060-ti-8gb", 8192, "NVIDIA GeForce RTX 5060 Ti 8 GB"),
        ("3060-12g", 12288, "NVIDIA GeForce RTX 3060 12 GB"),
        ("7900xt", 20480, "AMD Radeon RX 7900 XT 20 GB"),
        ("RX 7900 XTX", 24576, "AMD Radeon RX 7900 XTX 24 GB"),
        ("b70", 32768, "Intel Arc Pro B70 32 GB"),
    ],
)
def test_cards_by_size_and_by_name(card, mebibytes, description):
    found = plan(TINY, "--card", card, "-c", 512)
    assert (found["devices"][0]["total_bytes"], found["devices"][0]["description"]) == (mebibytes * MIB, description)
    assert (found["decode_ceiling"] is None) == (description == "a card of that size")


def test_a_bad_card_is_named_and_a_bare_number_is_a_size():
    assert "RTX 4090, RTX 5060" in error_line("fit", "-m", TINY, "--card", "rtx4091")
    for size in ("0", "-1G", "16T", "G", "rtx6000"):
        assert "--card" in error_line("fit", "-m", TINY, "--card", size)
    assert "for the card, write" in quern("fit", "-m", TINY, "--card", 4090).stderr


def test_the_ceiling_counts_the_weights_that_a_token_reads():
    def stored(path):
        return {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}

    def ceiling(path, *flags):
        return plan(path, "-c", 512, "--card", *flags)["decode_ceiling"]

    dense, sparse = stored(TINY), stored(MIXTURE)
    [mtp] = {name.split("nextn")[0] for name in dense if "nextn" in name}
    read = sum(size for name, size in dense.items() if not name.startswith(mtp))
    read -= dense["token_embd.weight"] if "output.weight" in dense else 0
    assert ceiling(TINY, "rtx4090") == pytest.approx(1008e9 / read)
    assert ceiling(TINY, "rtx4090,rtx4090") == pytest.approx(1008e9 / read)
    assert 360e9 / read < ceiling(TINY, "rtx4090,rtx3060") < 1008e9 / read
    assert ceiling(TINY, "rtx4090,rtx3060", "-sm", "none", "-mg", 1) == pytest.approx(360e9 / read)
    assert 1008e9 / read < ceiling(TINY, "rtx4090,rtx4090", "-sm", "tensor") <= 2016e9 / read
    # Three of its eight experts are used.
    read = sum(size * 3 / 8 if "_exps" in name else size for name, size in sparse.items())
    read -= sparse["token_embd.weight"] if "output.weight" in sparse else 0
    assert ceiling(MIXTURE, "b580") == pytest.approx(456e9 / read)
    assert ceiling(MIXTURE, "b580", "--cpu-moe") is None


def test_a_fit_says_on_what():
    for flags, runs_on, where in [
        (["-dev", "CPU"], "cpu", "on the CPU alone, in host RAM"),
        (["--card", "h100"], "gpu", "on Card0 (NVIDIA H100 80 GB)"),
        (["--card", "h100", "-ngl", 1], "gpu_and_cpu", "partly on Card0 (NVIDIA H100 80 GB), with "),
    ]:
        assert plan(TINY, "-c", 512, *flags)["runs_on"] == runs_on
        assert f"It fits {where}" in quern("fit", "-m", TINY, "-c", 512, *flags).stdout


def mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Nothing may be left among the temporary files, or in the hub's cache."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert list(folder.iterdir()) == [] and not (tmp_path / "hf").exists()


def test_each_quantisation_is_planned_from_its_header(hollow, hub, scratch):
    paths = {f"big-{mix.upper()}.gguf": hollow("27b", mix) for mix in ("q4_k_m", "q3_k_s")}
    hub.files = {name: mapped(path) for name, path in paths.items()} | {"big-IQ1_S.gguf": b"<html>"}
    flags = ["--card", "rtx5080", "-ngl", 99]
    result = quern("fit", "-hf", "o/tiny", "-o", "json", *flags)
    # The default, Q4_K_M, is too large for the card.
    assert result.returncode == 1 and "needs" in result.stderr
    damaged, small, large = json.loads(result.stdout)["quantisations"]
    assert damaged["error"].startswith("big-IQ1_S.gguf is an HTML page")
    assert small["plan"]["devices"][0] == plan(paths[small["file"]], *flags)["devices"][0]
    assert small["bytes"] == paths["big-Q3_K_S.gguf"].stat().st_size
    assert large["error"] in error_line("fit", "-m", paths["big-Q4_K_M.gguf"], *flags)
    assert hub.sent_bytes < 3 * 16 * MIB
    row = quern("fit", "-hf", "o/tiny", *flags).stdout.splitlines()[2].split()
    assert row[0] == small["file"]
    assert row[3:6] == [str(small["plan"]["n_ctx"]), f"{small['plan']['decode_ceiling']:.0f}/s", "on"]


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_hub_plan_has_the_projector_and_all_parts(hub, scratch, tmp_path, ignores_ranges):
    local = tmp_path / "local"
    local.mkdir()
    gguf_files.write(local / "tiny-Q4_0.gguf", *gguf_files.read(TINY), split_max_tensors=40)
    (local / "mmproj-F16.gguf").write_bytes(TINY.with_name("tiny-mmproj-f16.gguf").read_bytes())
    hub.files, hub.ignores_ranges = {path.name: path.read_bytes() for path in local.iterdir()}, ignores_ranges
    flags = ["--card", "8G", "-c", 512]
    found = json.loads(quern("fit", "-hf", "o/tiny:q4_0", "-o", "json", *flags, check=True).stdout)
    assert found["devices"][0] == plan(min(local.glob("tiny*")), *flags, "-mm", local / "mmproj-F16.gguf")["devices"][0]
    assert "images through mmproj-F16.gguf: it belongs to the model" in found["reasons"]
    assert len(set(hub.downloaded_names())) > 2 and "quantisations" not in found


def test_a_header_that_breaks_off_or_is_refused_gets_one_line(hub, scratch):
    hub.files = {"tiny-Q4_0.gguf": TINY.read_bytes()[:2000]}
    assert "ends inside its header" in error_line("fit", "-hf", "o/tiny:Q4_0")
    hub.files = {"tiny-Q4_0.gguf": TINY.read_bytes()[:-100_000]}
    assert ": tiny-Q4_0.gguf is truncated" in error_line("fit", "-hf", "o/tiny:Q4_0")
    hub.refusal = lambda path: "/resolve/" in path and (403, {})
    assert "HF_TOKEN" in error_line("fit", "-hf", "o/tiny:Q4_0")
    assert "404" in error_line("fit", "-hf", "o/absent")


def test_a_safetensors_repository_is_planned_from_its_headers(hub, scratch, tmp_path):
    folder = tmp_path / "checkpoint"
    pytest.importorskip("test_checkpoints").write_checkpoint(folder, "qwen3")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    flags = ["--card", "8G", "-c", 512]
    found = json.loads(quern("fit", "-hf", "o/tiny:Q8_0", "-o", "json", *flags, check=True).stdout)
    assert found["devices"][0] == plan(folder, "--quantize", "Q8_0", *flags)["devices"][0]
