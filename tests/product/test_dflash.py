"""A small random DFlash drafter, against transformers' hidden states and a PyTorch version of the block."""

import subprocess

import gguf
import gguf_files
import numpy as np
import pytest
from harness import BUILD, EXPECTED, TINY, quern

torch = pytest.importorskip("torch")
oracle = pytest.importorskip("oracle")

TAPS, BLOCK, MASK, WINDOW, HEADS, KV_HEADS, SIZE, INNER, BASE = [0, 3, 7], 8, 5, 12, 4, 2, 64, 96, 1e4
CAUSAL_SCALE = 0.2
OLD_NAMES = {"fc": "dflash_fc", "enc.output_norm": "dflash_hidden_norm", "ffn_norm": "post_attention_norm"}


def random_weights(model):
    torch.manual_seed(1)
    width = model.config.hidden_size
    shapes = {"fc": (width, len(TAPS) * width), "enc.output_norm": (width,), "output_norm": (width,)}
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q_norm": (SIZE,), "attn_k_norm": (SIZE,)}
    layer |= {"attn_q": (HEADS * SIZE, width), "attn_output": (width, HEADS * SIZE), "ffn_down": (width, INNER)}
    layer |= dict.fromkeys(["attn_k", "attn_v"], (KV_HEADS * SIZE, width))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, width))
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    # Its own head, since the copy of the model's that it would borrow is coarse.
    return {"output": model.lm_head.weight.detach()} | {
        name: torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.2 * torch.randn(shape)
        for name, shape in shapes.items()
    }


def write(path, weights, old, causal=False):
    writer = gguf.GGUFWriter(path, "dflash-draft" if old else "dflash")
    writer.add_block_count(2)
    writer.add_embedding_length(len(weights["output_norm"]))
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(BASE)
    writer.add_sliding_window(WINDOW)
    writer.add_sliding_window_pattern([True, False])
    writer.add_mask_token_id(MASK)
    if causal:
        writer.add_causal_attention(True)
        writer.add_attention_scale(CAUSAL_SCALE)
    writer.add_uint32("dflash-draft.dflash.block_size" if old else "dflash.block_size", BLOCK)
    taps_key = "dflash-draft.dflash.target_layer_ids" if old else "dflash.target_layers"
    writer.add_array(taps_key, [tap + (not old) for tap in TAPS])
    for name, value in weights.items():
        for new_name, old_name in OLD_NAMES.items() if old else ():
            name = name.removesuffix(new_name) + old_name if name.endswith(new_name) else name
        writer.add_tensor(f"{name}.weight", value.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def norm(values, weight):
    return torch.nn.functional.rms_norm(values, weight.shape, weight, 1e-6)


def turned(heads, positions):
    turns = torch.polar(torch.ones(()), positions[:, None, None] * BASE ** (-torch.arange(0, SIZE, 2) / SIZE))
    pairs = torch.complex(*heads.chunk(2, -1)) * turns
    return torch.cat([pairs.real, pairs.imag], -1)


def block_logits(model, weights, tokens, causal):
    taps = []
    for index in TAPS:
        model.model.layers[index].register_forward_hook(lambda _layer, _inputs, output: taps.append(output[0]))
    model(torch.tensor([tokens[:-1]]))
    context = norm(torch.cat(taps, -1) @ weights["fc"].T, weights["enc.output_norm"])
    positions = torch.arange(len(context) + BLOCK)
    rows = model.model.embed_tokens(torch.tensor([tokens[-1]] + [MASK] * (BLOCK - 1)))
    for index in range(2):
        layer = {name.split(".", 2)[2]: value for name, value in weights.items() if name.startswith(f"blk.{index}.")}
        normed = norm(rows, layer["attn_norm"])
        seen = torch.cat([context, normed])
        queries = turned(
            norm((normed @ layer["attn_q"].T).view(-1, HEADS, SIZE), layer["attn_q_norm"]), positions[-BLOCK:]
        )
        keys = turned(norm((seen @ layer["attn_k"].T).view(-1, KV_HEADS, SIZE), layer["attn_k_norm"]), positions)
        values = (seen @ layer["attn_v"].T).view(-1, KV_HEADS, SIZE)
        distances = positions[-BLOCK:, None] - positions
        visible = (distances < (WINDOW if index == 0 else len(positions))) & (distances >= (0 if causal else -BLOCK))
        scale = CAUSAL_SCALE if causal else None
        operands = (operand.transpose(0, 1)[None] for operand in (queries, keys, values))
        mixed = torch.nn.functional.scaled_dot_product_attention(*operands, visible, scale=scale, enable_gqa=True)
        rows = rows + mixed[0].transpose(0, 1).flatten(1) @ layer["attn_output"].T
        normed = norm(rows, layer["ffn_norm"])
        rows = (
            rows
            + (torch.nn.functional.silu(normed @ layer["ffn_gate"].T) * (normed @ layer["ffn_up"].T))
            @ layer["ffn_down"].T
        )
    return norm(rows[1:], weights["output_norm"]) @ weights["output"].T


@pytest.mark.parametrize("old, causal", [(False, False), (True, False), (False, True)])
def test_a_block_agrees_with_pytorch(tmp_path, old, causal):
    model = oracle.load(str(TINY))
    weights = random_weights(model)
    write(tmp_path / "drafter.gguf", weights, old, causal)
    tokens = EXPECTED["dense"][1]["tokens"][:60]
    with torch.no_grad():
        right = block_logits(model, weights, tokens, causal).numpy()
    command = [BUILD / "block_logits", TINY, tmp_path / "drafter.gguf", *map(str, tokens)]
    found = np.frombuffer(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout, np.float32)
    # The caches are f16, which rounds to 5 parts in 10,000.
    assert np.abs(found.reshape(right.shape) - right).max() < 0.005 * right.std()


def test_a_key_of_another_familys_drafter_is_named(tmp_path):
    write(tmp_path / "plain.gguf", random_weights(oracle.load(str(TINY))), False)
    keys, tensors = gguf_files.read(tmp_path / "plain.gguf")
    keys["dflash.embedding_scale"] = (16.0, gguf_files.Type.FLOAT32)
    drafter = gguf_files.write(tmp_path / "scaled.gguf", keys, tensors)
    assert "dflash.embedding_scale" in quern("run", "-m", TINY, "-md", drafter, "-p", "Hello", "-n", "1").stderr
