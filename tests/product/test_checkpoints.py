"""Small random checkpoints of each architecture, written and run by transformers."""

import json

import numpy as np
import pytest
from harness import Server, error_line, quern
from test_images import data_url, encoded, noise, showing

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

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
CASES = {
    "llama": ("LlamaConfig", dict(num_key_value_heads=1, rope_parameters=LLAMA3), (r"\p{L}", "{1,3}", "")),
    "qwen2": ("Qwen2Config", dict(num_key_value_heads=2, tie_word_embeddings=True), (r"\p{L}", "", "")),
    "qwen3": ("Qwen3Config", dict(num_key_value_heads=1, head_dim=128), (r"\p{L}", "", "")),
    "qwen35": (
        "Qwen3_5TextConfig",
        dict(num_key_value_heads=1, head_dim=256, linear_num_key_heads=2, linear_num_value_heads=6),
        (r"[\p{L}\p{M}]", "", r"\p{M}"),
    ),
}


def write_checkpoint(folder, name, vision=None):
    kind, sizes, pattern = CASES[name]
    torch.manual_seed(1)
    config = getattr(transformers, kind)(**SIZES, **sizes)
    if vision:
        whole = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision, image_token_id=1)
        model = transformers.Qwen3_5ForConditionalGeneration(whole).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weights in model.parameters():
        weights.data += torch.randn_like(weights) * (0.2 if weights.dim() != 2 else weights.shape[1] ** -0.5)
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
        assert again["timings"]["cache_n"] == (0 if name == "qwen35" else 69)
        np.testing.assert_allclose(embedding, pooled / pooled.norm(), atol=1e-3)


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
