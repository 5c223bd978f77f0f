"""When the plan has room for an f16 copy of a layer's KV cache, and what becomes of it."""

import json
import shutil

import pytest
from harness import BUILD, TINY, error_line, simulated_server
from mock_gpus import Machine
from test_fit import plan

Q8_0 = ("-ctk", "q8_0", "-ctv", "q8_0")


def scratch_of(found):
    return [device["breakdown"].get("scratch", 0) for device in found["devices"]]


def copy_bytes(model, *flags):
    """On each device, the host last."""
    with_copy, without = (scratch_of(plan(model, *flags, *more)) for more in ([], ["--kv-copy", "off"]))
    return [a - b for a, b in zip(with_copy, without, strict=True)]


@pytest.mark.parametrize("mode", [[], ["--kv-copy", "ON"]])
def test_each_card_has_one_copy_for_all_its_layers(hollow, mode):
    flags = ["-c", 65536, *Q8_0, *mode]
    # Keys and values of four heads, and a spare page.
    layer = 2 * 4 * 256 * 2 * (65536 + 64)
    assert copy_bytes(hollow("27b", "q4_0"), "--card", "32G", *flags) == [layer, 0]
    assert copy_bytes(hollow("27b", "q4_0"), "--card", "24G,24G", "-ts", "1,1", *flags) == [layer, layer, 0]
    assert copy_bytes(hollow("27b", "q4_0"), "--card", "24G,24G", "-ts", "1,1", "-sm", "tensor", *flags) == [
        layer / 2,
        layer / 2,
        0,
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--card 80G",
        "--card 80G -ctk q8_0 -ub 448",
        "--card 80G -ctk q8_0 --kernels plain",
        "-dev CPU -ctk q8_0 -ub 1024",
    ],
)
def test_no_room_is_taken_where_no_copy_would_be_made(flags):
    asked = ["-c", 4096, *flags.split(), "--kv-copy", "on"]
    assert not any(copy_bytes(TINY, *asked))
    assert "--kv-copy has no effect" in json.dumps(plan(TINY, *asked))


def test_only_the_flag_takes_its_room_from_the_context(hollow):
    model = hollow("27b", "q3_k_s")
    usual, off, on = (plan(model, "--card", "16G", "--kv-copy", mode) for mode in ("auto", "off", "on"))
    assert usual["devices"][0] == off["devices"][0] and usual["n_ctx"] == off["n_ctx"]
    assert "no f16 copy" in json.dumps(usual) and "f16 copy" not in json.dumps(off)
    assert "an f16 copy" in json.dumps(on)


def test_the_flag_keeps_a_batch_that_uses_the_copy(hollow):
    # Its heads have four queries a token, too few in batches of 512.
    flags = [hollow("9b", "q4_0"), "--card", "8G", "-ngl", 99, "--spec-type", "none", *Q8_0]
    most = int(error_line("fit", "-m", *flags, "-c", 1 << 20).split("; -c ")[1].split()[0])
    assert plan(*flags, "-c", most)["n_ubatch"] == 512
    assert "--kv-copy off" in error_line("fit", "-m", *flags, "-c", most, "--kv-copy", "on")


def test_the_first_load_tries_the_copy_only_if_it_is_planned(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("HIP0")

    def copied_and_tried(mode):
        result = machine.quern(
            "bench", "-m", TINY, *Q8_0, *"-p 8 -n 0 -ub 704 -r 1 -o json --products bf16 --kv-copy".split(), mode
        )
        assert result.returncode == 0, result.stderr
        (verdict,) = tmp_path.glob("cache/quern/devices/*.json")
        return json.loads(result.stdout)[0]["kv_copy"], "f16_copy" in verdict.read_text()

    assert copied_and_tried("off") == (False, False)
    assert copied_and_tried("on") == (True, True)


def test_a_copy_must_fit_one_buffer(tmp_path):
    machine = Machine(tmp_path)
    # Its buffers have at most 4 MiB.
    shutil.copy(BUILD / "libquern-simulator.so", tmp_path / "libquern-hip.so")

    def fit(*flags):
        return machine.quern("fit", "-m", TINY, *Q8_0, "-dev", "HIP-rdna4", "-ub", 704, *flags)

    assert "an f16 copy" in fit("-c", 1536).stdout
    assert "no f16 copy" in fit("-c", 2048).stdout
    assert "--kv-copy on needs 4.1 MiB in one buffer" in fit("-c", 2048, "--kv-copy", "on").stderr


def test_a_bad_value_is_named():
    assert "--kv-copy" in error_line("fit", "-m", TINY, "--kv-copy", "f16")


@pytest.mark.release
def test_a_reply_is_the_same_through_the_copy_beside_windows_and_shared_caches(tmp_path):
    pytest.importorskip("transformers")
    from family_checkpoints import FULL, SLIDING, random_tokens, write_checkpoint

    folder = tmp_path / "model"
    folder.mkdir()
    # With 24 queries a token, batches of 128 take the copy.
    layers = dict(num_hidden_layers=4, layer_types=[SLIDING, FULL, SLIDING, FULL])
    write_checkpoint(folder, "gemma4-e", **layers, num_attention_heads=24, num_key_value_heads=1, global_head_dim=64)
    flags = [*Q8_0, "-ub", 128, "--products", "bf16", "--kv-copy"]

    def reply(mode):
        with simulated_server(tmp_path, folder, "-c", 512, *flags, mode) as server:
            request = {"prompt": random_tokens(140), "n_predict": 2, "n_probs": 8, "temperature": 0, "ignore_eos": True}
            return server.post("/completion", request)["completion_probabilities"]

    assert reply("on") == reply("off")
    traced = "-dev HIP-rdna4 --tile-shape 0 -p 128 -n 0 -r 1 --no-warmup --trace".split()
    assert "copy_kv" in Machine(tmp_path).quern("bench", "-m", folder, *traced, *flags, "on").stderr
