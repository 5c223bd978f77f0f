"""Gemma 4, gpt-oss, Muse Glimmer and Nemotron-H, against transformers."""

import json
import math

import gguf_files
import numpy as np
import pytest
from harness import Server, error_line, quern, simulated_server

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

from family_checkpoints import CASES, TEXT, WINDOW, largest_error, random_tokens, write_checkpoint  # noqa: E402

# A window's ring is then three pages, so the prompts go round it.
FLAGS = ("-ctk", "f32", "-ctv", "f32", "-c", "512", "-ub", "64", "--cache-disk", "0")
TOKENS = random_tokens(300)
TOLERANCE, GPU_TOLERANCE = 2e-3, 0.02


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    written = {}

    def of(name):
        if name not in written:
            folder = tmp_path_factory.mktemp(name)
            written[name] = folder, *write_checkpoint(folder, name)
            result = quern("quantize", folder, folder / "m.gguf", "F32")
            assert result.returncode == 0, result.stderr
        return written[name]

    return of


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_gguf_agree_with_transformers_also_after_a_rewind(checkpoint, name):
    folder, model, tokenizer = checkpoint(name)
    for path in (folder, folder / "m.gguf"):
        with Server(*FLAGS, model=path) as server:
            assert server.post("/tokenize", {"content": TEXT})["tokens"] == tokenizer.encode(TEXT).ids
            assert largest_error(server, model, TOKENS[:200], 0) < TOLERANCE
            assert largest_error(server, model, TOKENS, 199) < TOLERANCE
            assert largest_error(server, model, TOKENS[:230], 199) < TOLERANCE


def test_gemmas_global_heads_may_be_as_large_as_its_others(tmp_path):
    model, _ = write_checkpoint(tmp_path, "gemma4-e", global_head_dim=64)
    with Server(*FLAGS, model=tmp_path) as server:
        assert largest_error(server, model, TOKENS[:100]) < TOLERANCE


@pytest.mark.parametrize("name", [name for name in CASES if name != "gemma4-unified"])
def test_both_splits(checkpoint, name):
    folder, model, _ = checkpoint(name)
    # Among three devices, some slices are empty.
    for devices, split in (("CPU,CPU", "layer"), ("CPU,CPU,CPU", "tensor")):
        with Server(*FLAGS, "-dev", devices, "-sm", split, model=folder) as server:
            assert largest_error(server, model, TOKENS[:150]) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4-e", "gpt-oss", "nemotron-h-experts"])
def test_drafts_change_no_token(checkpoint, name):
    folder, _, _ = checkpoint(name)
    assert quern("quantize", folder, folder / "draft.gguf", "Q4_0").returncode == 0
    request = {"prompt": TOKENS[:100], "n_predict": 60, "seed": 1, "return_tokens": True, "ignore_eos": True}
    with Server(*FLAGS, "--spec-type", "none", model=folder) as server:
        plain = server.post("/completion", request)
    with Server(*FLAGS, "-md", folder / "draft.gguf", "--draft-min", "4", "--draft-max", "4", model=folder) as server:
        drafted = server.post("/completion", request)
    assert drafted["tokens"] == plain["tokens"]
    assert 0 < drafted["timings"]["draft_n_accepted"] < drafted["timings"]["draft_n"]


def assert_resumes_from_host_and_disk(folder, model, tokens):
    flags = (*FLAGS[:-2], "-np", "1")
    with Server(*flags, model=folder) as server:
        assert largest_error(server, model, tokens, 0) < TOLERANCE
        # These leave it neither its pages nor a snapshot on the device.
        for first in (1, 2, 3):
            server.post("/completion", {"prompt": tokens[first:] + tokens[:150], "n_predict": 1})
        assert largest_error(server, model, tokens, 299) < TOLERANCE
    with Server(*flags, model=folder) as server:
        assert largest_error(server, model, tokens, 299) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4-e", "gpt-oss", "nemotron-h-experts"])
def test_a_prompt_resumes_from_the_host_and_from_the_disk(checkpoint, name):
    folder, model, _ = checkpoint(name)
    assert_resumes_from_host_and_disk(folder, model, TOKENS)


@pytest.mark.parametrize(
    "name, flags",
    [
        *(pytest.param(name, (), marks=pytest.mark.release) for name in CASES),
        ("gemma4-experts", ("-ngl", "1")),
        pytest.param("gemma4-e", ("-ngl", "2"), marks=pytest.mark.release),
        pytest.param("gpt-oss", ("--cpu-moe",), marks=pytest.mark.release),
        pytest.param("nemotron-h-latent", ("-ngl", "1"), marks=pytest.mark.release),
    ],
)
def test_on_a_simulated_gpu_also_with_weights_on_the_host(checkpoint, tmp_path, name, flags):
    folder, model, _ = checkpoint(name)
    with simulated_server(tmp_path, folder, "-c", "512", "-ub", "64", *flags) as server:
        assert ("of weights on the host" in server.log()) == bool(flags)
        assert largest_error(server, model, TOKENS[:70], 0) < GPU_TOLERANCE
        assert largest_error(server, model, TOKENS[:100], 69) < GPU_TOLERANCE
        assert largest_error(server, model, TOKENS[:85], 69) < GPU_TOLERANCE


def set_key(key, value, kind=gguf_files.Type.UINT32):
    return lambda keys, _: keys.update({f"{keys['general.architecture'][0]}.{key}": (value, kind)})


def fill(ending, value):
    def change(_, tensors):
        names = [name for name in tensors if name.endswith(ending)]
        assert names
        tensors.update({name: gguf_files.floats(np.full_like(tensors[name][0], value)) for name in names})

    return change


@pytest.mark.parametrize(
    "name, change",
    [
        ("gemma4", set_key("attention.sliding_window", WINDOW + 1)),
        ("gemma4", set_key("final_logit_softcapping", 0.0, gguf_files.Type.FLOAT32)),
        ("gemma4", fill("layer_output_scale.weight", 1)),
        ("gemma4", fill("rope_freqs.weight", 1)),
        ("gemma4-experts", fill("ffn_down_exps.scale", 1)),
        ("gemma4-e", set_key("attention.sliding_window", WINDOW - 1)),
        ("gpt-oss", set_key("attention.sliding_window", WINDOW + 1)),
        ("gpt-oss", set_key("rope.scaling.yarn_attn_factor", 1.0, gguf_files.Type.FLOAT32)),
        ("gpt-oss", set_key("rope.scaling.yarn_truncate", True, gguf_files.Type.BOOL)),
        ("gpt-oss", fill("attn_sinks.weight", -100)),
        ("muse-glimmer", set_key("attention.sliding_window", WINDOW + 1)),
        ("nemotron-h-experts", set_key("expert_weights_scale", 1.0, gguf_files.Type.FLOAT32)),
        ("nemotron-h-experts", fill("exp_probs_b.bias", 0)),
    ],
)
def test_these_weights_show_a_small_fault(checkpoint, tmp_path, name, change):
    folder, model, _ = checkpoint(name)
    keys, tensors = gguf_files.read(folder / "m.gguf")
    change(keys, tensors)
    with Server(*FLAGS, model=gguf_files.write(tmp_path / "faulty.gguf", keys, tensors)) as server:
        assert largest_error(server, model, TOKENS[:200]) > 2 * GPU_TOLERANCE


def test_gpt_oss_without_the_keys_that_early_files_lack(checkpoint, tmp_path):
    folder, model, _ = checkpoint("gpt-oss")
    keys, tensors = gguf_files.read(folder / "m.gguf")
    del keys["gpt-oss.attention.sliding_window_pattern"], keys["gpt-oss.rope.scaling.yarn_truncate"]
    with Server(*FLAGS, model=gguf_files.write(tmp_path / "early.gguf", keys, tensors)) as server:
        assert largest_error(server, model, TOKENS[:100]) < TOLERANCE


def test_gpt_oss_with_its_experts_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, _ = write_checkpoint(tmp_path, "gpt-oss")
    stored = {name: value.clone() for name, value in safetensors.load_file(tmp_path / "model.safetensors").items()}
    expected = {}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(118, 124, (experts, rows, columns // 32), dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).numpy()
    safetensors.save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    assert quern("quantize", tmp_path, tmp_path / "m.gguf", "F32").returncode == 0
    _, tensors = gguf_files.read(tmp_path / "m.gguf")
    for layer in range(model.config.num_hidden_layers):
        gate_up, down = (expected[f"model.layers.{layer}.mlp.experts.{part}_proj"] for part in ("gate_up", "down"))
        for part, values in (("gate", gate_up[:, ::2]), ("up", gate_up[:, 1::2]), ("down", down)):
            np.testing.assert_array_equal(tensors[f"blk.{layer}.ffn_{part}_exps.weight"][0], values)


def test_nemotron_as_it_is_published_with_an_infinity_and_its_cards_sampling(tmp_path):
    model, _ = write_checkpoint(tmp_path, "nemotron-h")
    config = json.loads((tmp_path / "config.json").read_text())
    odd = {"note": 'a " NaN \\', "time_step_limit": [0.0, math.inf], "others": [-math.inf, math.nan]}
    (tmp_path / "config.json").write_text(json.dumps(config | odd))
    with Server(*FLAGS, model=tmp_path) as server:
        assert largest_error(server, model, TOKENS[:30]) < TOLERANCE
        defaults = server.request("/props")[1]["default_generation_settings"]["params"]
    assert (defaults["temperature"], defaults["top_p"]) == pytest.approx((0.6, 0.95))


def test_layers_that_share_caches_stay_on_one_device(checkpoint):
    plan = quern("fit", "-m", checkpoint("gemma4-e")[0], "-dev", "CPU,CPU", "-sm", "layer").stdout
    assert "0 on CPU, 6 on CPU" in plan and "each other's caches" in plan


@pytest.mark.parametrize(
    "name, change",
    [
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gpt-oss", {"swiglu_limit": 5.0}),
        ("muse-glimmer", {"text_config": {"post_norm_eps": 1e-3}}),
        ("nemotron-h-experts", {"n_group": 2}),
    ],
)
def test_a_configuration_that_would_change_the_results_is_refused(checkpoint, tmp_path, name, change):
    folder = checkpoint(name)[0]
    for path in folder.glob("*.safetensors"):
        (tmp_path / path.name).symlink_to(path)
    config = json.loads((folder / "config.json").read_text())
    change = change.get("text_config", change)
    config.get("text_config", config).update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert next(iter(change)) in error_line("run", "-m", tmp_path)
