"""Small random checkpoints of each architecture, written and run by transformers."""

import json

import gguf_files
import numpy as np
import pytest
from harness import Server, error_line, quern
from test_images import data_url, encoded, noise, showing

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")

TEXT = "It's 12345 o'clock,\r\n  so the naïve cafe\u0301 SERVES   tea 中文 😀!\n\n" * 3
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}%s| ?[^\s\p{L}%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZES = dict(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=2)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=5e4,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
HYBRID = dict(num_key_value_heads=1, head_dim=256, linear_num_key_heads=2, linear_num_value_heads=6)
EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=96)
LETTERS, LETTERS_AND_MARKS = (r"\p{L}", "", ""), (r"[\p{L}\p{M}]", "", r"\p{M}")
CASES = {
    "llama": ("LlamaConfig", dict(num_key_value_heads=1, rope_parameters=LLAMA3), (r"\p{L}", "{1,3}", "")),
    "qwen2": ("Qwen2Config", dict(num_key_value_heads=2, tie_word_embeddings=True), LETTERS),
    "qwen3": ("Qwen3Config", dict(num_key_value_heads=1, head_dim=128), LETTERS),
    "qwen3moe": ("Qwen3MoeConfig", dict(EXPERTS, num_key_value_heads=2, head_dim=128, norm_topk_prob=True), LETTERS),
    "qwen3next": ("Qwen3NextConfig", dict(**HYBRID, **EXPERTS, shared_expert_intermediate_size=96), LETTERS),
    "qwen35": ("Qwen3_5TextConfig", HYBRID, LETTERS_AND_MARKS),
    "qwen35moe": (
        "Qwen3_5MoeTextConfig",
        dict(**HYBRID, **EXPERTS, shared_expert_intermediate_size=160),
        LETTERS_AND_MARKS,
    ),
}


def write_checkpoint(folder, name, vision=None, **changes):
    kind, sizes, pattern = CASES[name]
    torch.manual_seed(1)
    config = getattr(transformers, kind)(**SIZES, **sizes | changes)
    if vision:
        whole = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision, image_token_id=1)
        model = transformers.Qwen3_5ForConditionalGeneration(whole).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter, weights in model.named_parameters():
        is_matrix = weights.dim() == 2 or "experts" in parameter
        weights.data += torch.randn_like(weights) * (weights.shape[-1] ** -0.5 if is_matrix else 0.2)
    if vision:
        # Quern holds the encoder in 16 bits, as published checkpoints do.
        model.model.visual.half().float()
    model.save_pretrained(folder, max_shard_size="1MB")

    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "llama"))
    split = steps.Split(tokenizers.Regex(PATTERN % pattern), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    if name != "llama":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    alphabet = steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=290, initial_alphabet=alphabet, special_tokens=["<|im_end|>", "<|image_pad|>"]
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    return model, tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_gguf_agree_with_transformers(tmp_path, name):
    model, tokens = write_checkpoint(tmp_path, name)
    assert quern("quantize", tmp_path, tmp_path / "m.gguf", "F32").returncode == 0
    for path in (tmp_path, tmp_path / "m.gguf"):
        with Server("-ctk", "f32", "-ctv", "f32", "-c", "512", "--pooling", "mean", model=path) as server:
            assert server.post("/tokenize", {"content": TEXT})["tokens"] == tokens
            request = {"prompt": tokens, "n_predict": 4, "n_probs": 8, "return_tokens": True, "ignore_eos": True}
            reply = server.post("/completion", request)
            again = server.post("/completion", {**request, "prompt": tokens[:70]})
            embedding = server.post("/v1/embeddings", {"input": tokens})["data"][0]["embedding"]
        with torch.no_grad():
            expected = model(torch.tensor([tokens + reply["tokens"]])).logits[0].log_softmax(-1)
            pooled = model.model(torch.tensor([tokens])).last_hidden_state[0].mean(0)
        steps = [
            *enumerate(reply["completion_probabilities"], len(tokens) - 1),
            (69, again["completion_probabilities"][0]),
        ]
        for position, step in steps:
            for entry in step["top_logprobs"]:
                assert entry["logprob"] == pytest.approx(float(expected[position, entry["id"]]), abs=2e-3)
        assert again["timings"]["cache_n"] == (0 if "linear_num_key_heads" in CASES[name][1] else 69)
        np.testing.assert_allclose(embedding, pooled / pooled.norm(), atol=1e-3)


def expect_agreement(path, model, tokens, *flags):
    request = {"prompt": tokens, "n_predict": 4, "n_probs": 8, "return_tokens": True, "ignore_eos": True}
    with Server("-ctk", "f32", "-ctv", "f32", "-c", "512", *flags, model=path) as server:
        reply = server.post("/completion", request)
    with torch.no_grad():
        expected = model(torch.tensor([tokens + reply["tokens"]])).logits[0].log_softmax(-1)
    assert len(reply["completion_probabilities"]) == 4
    for position, step in enumerate(reply["completion_probabilities"], len(tokens) - 1):
        for entry in step["top_logprobs"]:
            assert entry["logprob"] == pytest.approx(float(expected[position, entry["id"]]), abs=2e-3)


@pytest.mark.parametrize("name", ["qwen3moe", "qwen3next", "qwen35moe"])
def test_experts_agree_under_both_splits(tmp_path, name):
    model, tokens = write_checkpoint(tmp_path, name)
    expect_agreement(tmp_path, model, tokens, "-dev", "CPU,CPU", "-sm", "layer")
    expect_agreement(tmp_path, model, tokens, "-dev", "CPU,CPU", "-sm", "tensor")
    # Most of these slices have no heads, and some have only the routed experts or only the shared one.
    expect_agreement(tmp_path, model, tokens, "-dev", ",".join(["CPU"] * 5), "-sm", "tensor")


def write_sliding_checkpoint(folder, name):
    layers = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    sizes = dict(num_key_value_heads=2, use_sliding_window=True, sliding_window=100, layer_types=layers)
    model, _ = write_checkpoint(folder, name, **sizes)
    return model, np.random.default_rng(1).integers(2, 290, 900).tolist()


def expect_resumed(server, model, tokens, cached):
    request = {"prompt": tokens, "n_predict": 8, "n_probs": 8, "return_tokens": True, "ignore_eos": True}
    reply = server.post("/completion", request)
    assert reply["timings"]["cache_n"] == cached and len(reply["completion_probabilities"]) == 8
    with torch.no_grad():
        expected = model(torch.tensor([tokens + reply["tokens"]])).logits[0].log_softmax(-1)
    for position, step in enumerate(reply["completion_probabilities"], len(tokens) - 1):
        for entry in step["top_logprobs"]:
            assert entry["logprob"] == pytest.approx(float(expected[position, entry["id"]]), abs=2e-3)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_sliding_window_goes_round_its_ring_and_resumes_from_snapshots(tmp_path, name):
    model, tokens = write_sliding_checkpoint(tmp_path, name)
    (tmp_path / "slots").mkdir()
    # A ring is then four pages, so these prompts go round it several times.
    flags = ("-ctk", "f32", "-ctv", "f32", "-c", "1024", "-ub", "64", "--cache-disk", "0")
    flags += ("--slot-save-path", tmp_path / "slots")
    with Server(*flags, model=tmp_path) as server:
        expect_resumed(server, model, tokens[:550], 0)
        expect_resumed(server, model, tokens[:800], 549)
        expect_resumed(server, model, tokens[:700], 549)
        server.post("/completion", {"prompt": tokens[:820], "n_predict": 1})
        server.post("/slots/0?action=save", {"filename": "saved"})
    for split in ("layer", "tensor"):
        with Server(*flags, "-dev", "CPU,CPU", "-sm", split, model=tmp_path) as server:
            server.post("/slots/0?action=restore", {"filename": "saved"})
            expect_resumed(server, model, tokens, 820)


def test_a_sliding_window_takes_no_memory_for_the_rest_of_the_context(tmp_path):
    write_sliding_checkpoint(tmp_path, "qwen3")

    def kv_bytes(context):
        plan = json.loads(
            quern("fit", "-m", tmp_path, "-c", str(context), "-ctk", "f16", "-ctv", "f16", "-o", "json").stdout
        )
        return plan["devices"][0]["breakdown"]["kv_cache"]

    # One layer of the four has full attention: keys and values of 2 heads of 128, in 2 bytes each.
    assert kv_bytes(8192) - kv_bytes(4096) == 4096 * 2 * 2 * 128 * 2


def test_expert_weights_that_are_not_renormalised(tmp_path):
    expect_agreement(tmp_path, *write_checkpoint(tmp_path, "qwen3moe", norm_topk_prob=False))


def rewrite_weights(folder, change):
    tensors = {}
    for path in folder.glob("model*.safetensors"):
        tensors |= {name: value.clone() for name, value in safetensors.load_file(path).items()}
    for path in list(folder.glob("model*.safetensors*")):
        path.unlink()
    safetensors.save_file(change(tensors), folder / "model.safetensors")


def test_experts_stored_as_one_tensor(tmp_path):
    model, tokens = write_checkpoint(tmp_path, "qwen35moe")
    rewrite_weights(tmp_path, lambda _: model.state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    expect_agreement(tmp_path, model, tokens)


def test_qwen3_next_with_the_converters_split_projection(tmp_path):
    model, tokens = write_checkpoint(tmp_path, "qwen3next")
    assert quern("quantize", tmp_path, tmp_path / "m.gguf", "F32").returncode == 0
    keys, tensors = gguf_files.read(tmp_path / "m.gguf")
    for layer in range(3):
        by_key_head = tensors.pop(f"blk.{layer}.ssm_in.weight")[0].reshape(2, 8, 128, -1)
        q, k, v, z = (part.reshape(-1, 128) for part in np.split(by_key_head, [1, 2, 5], axis=1))
        tensors[f"blk.{layer}.attn_qkv.weight"] = gguf_files.floats(np.concatenate([q, k, v]))
        tensors[f"blk.{layer}.attn_gate.weight"] = gguf_files.floats(z)
    path = gguf_files.write(tmp_path / "split.gguf", keys, tensors)
    expect_agreement(path, model, tokens, "-dev", "CPU,CPU", "-sm", "tensor")
    # The layers are Qwen3.5's, and Ollama has a key for the order of their value heads.
    keys = {name.replace("qwen3next", "qwen35moe"): value for name, value in keys.items()}
    keys |= {"general.architecture": ("qwen35moe",), "qwen35moe.ssm.v_head_reordered": (False, gguf_files.Type.BOOL)}
    expect_agreement(gguf_files.write(tmp_path / "ollama.gguf", keys, tensors), model, tokens)


def test_a_missing_expert_and_layers_without_experts_are_named(tmp_path):
    write_checkpoint(tmp_path, "qwen3moe")
    rewrite_weights(tmp_path, lambda tensors: {n: v for n, v in tensors.items() if "1.mlp.experts.2.up" not in n})
    assert "expert 2 of blk.1.ffn_up_exps.weight is missing" in error_line("run", "-m", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"mlp_only_layers": [0]}))
    assert "mlp_only_layers" in error_line("run", "-m", tmp_path)


def test_a_folders_vision_encoder_agrees_with_transformers(tmp_path):
    vision = dict(depth=2, hidden_size=288, intermediate_size=256, num_heads=4, out_hidden_size=128)
    model, _ = write_checkpoint(tmp_path, "qwen35", vision)
    image = noise(320, 256)
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    with Server(
        "-ctk", "f32", "-ctv", "f32", "-c", "512", "--chat-template", "{{ 'tea<|image_pad|>tea' }}", model=tmp_path
    ) as server:
        text = server.post("/tokenize", {"content": "tea"})["tokens"]
        reply = server.chat([showing(data_url(encoded(image)))], max_tokens=1, logprobs=True, top_logprobs=8)
    tokens = torch.tensor([text + [1] * 80 + text])
    with torch.no_grad():
        output = model(tokens, mm_token_type_ids=(tokens == 1).int(), **processor(image, return_tensors="pt"))
    for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
        assert entry["logprob"] == pytest.approx(float(output.logits[0, -1].log_softmax(-1)[entry["id"]]), abs=2e-3)


def test_quantising_on_load_equals_the_quantised_file(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    quern("quantize", tmp_path, tmp_path / "m.gguf", "Q4_0")
    flags = ("-p", "tea", "-n", "8", "--temp", "0", "--ignore-eos")
    on_load = quern("run", "-m", tmp_path, "--quantize", "Q4_0", *flags)
    assert on_load.returncode == 0 and on_load.stdout == quern("run", "-m", tmp_path / "m.gguf", *flags).stdout


def test_a_broken_folder_gets_one_line(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    shard = sorted(tmp_path.glob("model-*.safetensors"))[0]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert "cut short" in error_line("run", "-m", tmp_path)
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in error_line("run", "-m", tmp_path)
    shard.unlink()
    assert shard.name in error_line("run", "-m", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "gpt2" in error_line("run", "-m", tmp_path)
