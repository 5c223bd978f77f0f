"""The same weights under each spelling that llama.cpp's converter and Ollama write give the same bits."""

import functools

import gguf
import gguf_files
import numpy as np
import pytest
from gguf_files import Type, floats, join
from harness import EXPECTED, MIXTURE, TINY, Server, error_line, quern

PROMPT = EXPECTED["dense"][1]["tokens"][:20]
ONE_DEVICE = ()
TENSOR_SPLIT = ("-dev", "CPU,CPU", "-sm", "tensor")


@functools.cache
def in_one_type(path):
    keys, tensors = gguf_files.read(path)
    for name, (data, kind) in tensors.items():
        if kind != gguf.GGMLQuantizationType.F32 and name.startswith("blk."):
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            tensors[name] = gguf.quantize(gguf.dequantize(data, kind), q8_0), q8_0
    return keys, tensors


def contents(path=TINY):
    """A copy to change. Its layers have one type, as they must to be joined."""
    return map(dict, in_one_type(path))


def reply(folder, keys, tensors, *flags):
    path = gguf_files.write(folder / "m.gguf", keys, tensors)
    with Server("-c", "256", "-t", "1", "--cache-disk", "0", *flags, model=path) as server:
        answer = server.post("/completion", {"prompt": PROMPT, "n_predict": 8, "n_probs": 4, "temperature": 0})
    assert len(answer["completion_probabilities"]) == 8
    return answer["completion_probabilities"], answer["timings"].get("draft_n_accepted")


def refusal(folder, keys, tensors):
    return error_line("run", "-m", gguf_files.write(folder / "m.gguf", keys, tensors), "-p", "Hello", "-n", "1")


def join_all(tensors):
    join(tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
    join(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    join(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    join(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"])


@pytest.mark.parametrize("devices", [ONE_DEVICE, TENSOR_SPLIT])
def test_joined_matrices_with_the_mtp_layer(tmp_path, devices):
    keys, tensors = contents()
    flags = (*devices, "--spec-type", "draft-mtp", "--draft-min", "2", "--draft-max", "2")
    apart = reply(tmp_path, keys, tensors, *flags)
    join_all(tensors)
    assert reply(tmp_path, keys, tensors, *flags) == apart and apart[1] > 0


def test_joined_matrices_of_a_mixture_without_its_optional_keys(tmp_path):
    keys, tensors = contents(MIXTURE)
    apart = reply(tmp_path, keys, tensors)
    join_all(tensors)
    del keys["qwen35moe.expert_feed_forward_length"], keys["qwen35moe.expert_shared_feed_forward_length"]
    assert reply(tmp_path, keys, tensors) == apart


@pytest.mark.parametrize("devices", [ONE_DEVICE, TENSOR_SPLIT])
def test_joined_biases(tmp_path, devices):
    keys, tensors = contents(MIXTURE)
    unbiased = reply(tmp_path, keys, tensors, *devices)
    for seed, part in enumerate(["attn_q", "attn_k", "attn_v"]):
        rows = len(tensors[f"blk.1.{part}.weight"][0])
        tensors[f"blk.1.{part}.bias"] = floats(np.random.default_rng(seed).normal(size=rows))
    apart = reply(tmp_path, keys, tensors, *devices)
    join_all(tensors)
    join(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], "bias")
    assert reply(tmp_path, keys, tensors, *devices) == apart != unbiased


def test_quantising_gives_joined_matrices_the_types_of_their_parts(tmp_path):
    keys, tensors = contents(MIXTURE)
    join_all(tensors)
    source = gguf_files.write(tmp_path / "m.gguf", keys | {"qwen35moe.block_count": (8, Type.UINT32)}, tensors)
    assert quern("quantize", source, tmp_path / "q.gguf", "Q4_K_M").returncode == 0
    types = {name: kind.name for name, (_, kind) in gguf_files.read(tmp_path / "q.gguf")[1].items()}
    assert (types["blk.0.ssm_beta_alpha.weight"], types["blk.0.attn_qkv_gate.weight"]) == ("Q8_0", "Q6_K")


def test_a_file_as_ollama_writes_it(tmp_path):
    keys, tensors = contents(MIXTURE)
    usual = reply(tmp_path, keys, tensors)
    for name in ("full_attention_interval", "attention.recurrent_layers"):
        keys.pop(f"qwen35moe.{name}", None)
    keys |= {
        "qwen35moe.attention.head_count_kv": ([0, 2], Type.ARRAY, Type.UINT32),
        "qwen35moe.rope.dimension_sections": ([11, 11, 10], Type.ARRAY, Type.INT32),
        "qwen35moe.feed_forward_length": (0, Type.UINT32),
        "qwen35moe.ssm.v_head_reordered": (True, Type.BOOL),
        "qwen35moe.vision.block_count": (1, Type.UINT32),
    }
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    tensors["v.patch_embed.weight"] = floats(np.ones((6, 2, 16, 16)))
    for name in ("v.blk.0.attn_q.weight", "mtp.fc.weight", "mtp.layers.0.mlp.experts.0.gate_proj.weight"):
        tensors[name] = floats(np.ones((32, 32)))
    assert reply(tmp_path, keys, tensors) == usual


def test_the_older_key_for_linear_rope_scaling(tmp_path):
    keys, tensors = contents(MIXTURE)
    newer, older = (
        reply(tmp_path, keys | {f"qwen35moe.rope.{name}": (4.0, Type.FLOAT32)}, tensors)
        for name in ("scaling.factor", "scale_linear")
    )
    assert older == newer != reply(tmp_path, keys, tensors)


def test_the_first_of_two_mtp_layers_drafts(tmp_path):
    keys, tensors = contents()
    flags = ("--spec-type", "draft-mtp", "--draft-min", "2", "--draft-max", "2")
    one = reply(tmp_path, keys, tensors, *flags)
    keys |= {"qwen35.block_count": (10, Type.UINT32), "qwen35.nextn_predict_layers": (2, Type.UINT32)}
    tensors |= {f"blk.9.{name[6:]}": tensors[name] for name in tensors if name[:6] == "blk.8." and "nextn" not in name}
    assert reply(tmp_path, keys, tensors, *flags) == one


@pytest.mark.parametrize("name", ["output.bias", "rope_factors_long.weight", "blk.1.attn_sinks.weight"])
def test_a_tensor_that_would_change_the_results_is_refused(tmp_path, name):
    keys, tensors = contents(MIXTURE)
    assert name in refusal(tmp_path, keys, tensors | {name: floats(np.ones(32))})


@pytest.mark.parametrize(
    "name, value", [("attention.causal", (False, Type.BOOL)), ("rope.scaling.attn_factor", (1.2, Type.FLOAT32))]
)
def test_a_key_that_would_change_the_results_is_refused(tmp_path, name, value):
    keys, tensors = contents(MIXTURE)
    assert name in refusal(tmp_path, keys | {f"qwen35moe.{name}": value}, tensors)


@pytest.mark.parametrize("command", [("run", "-p", "Hello"), ("serve", "--port", "0"), ("fit",), ("bench",)])
def test_an_unknown_family_is_refused_by_its_architecture(tmp_path, command):
    keys, tensors = contents(MIXTURE)
    keys |= {"general.architecture": ("rwkv7",), "tokenizer.ggml.model": ("rwkv", Type.STRING)}
    path = gguf_files.write(tmp_path / "m.gguf", keys, tensors)
    assert "architecture rwkv7" in error_line(*command, "-m", path)


def test_a_drafter_given_as_the_model_is_named_as_one(tmp_path):
    keys, tensors = contents()
    side_file = {name: tensor for name, tensor in tensors.items() if name[:4] != "blk." or name[:6] == "blk.8."}
    assert "-md" in refusal(tmp_path, keys, side_file)
    assert "-md" in refusal(tmp_path, keys | {"general.architecture": ("dflash",)}, side_file)
