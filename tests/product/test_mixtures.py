"""The fixture with experts, against transformers."""

import gguf
import gguf_files
import numpy as np
import pytest
import synth_gguf as synth
from harness import EXPECTED, MIXTURE, Server

torch = pytest.importorskip("torch")
oracle = pytest.importorskip("oracle")

# The routers read these channels, which come from the embedding alone.
ROUTER_CHANNELS = 16


def log_probabilities(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_the_expected_values_are_from_transformers_and_far_from_a_router_tie():
    model = oracle.load(str(MIXTURE))
    scores = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda router, inputs, _: scores.append(inputs[0] @ router.weight.T))
    for case in EXPECTED["moe"]:
        right = log_probabilities(model, case["tokens"] + [step[0][0] for step in case["steps"]])
        for position, step in enumerate(case["steps"], len(case["tokens"]) - 1):
            assert [value for _, value in step] == pytest.approx(right[position].topk(4).values.tolist(), abs=1e-3)
    ranked = torch.cat(scores).sort(descending=True).values
    used = model.config.num_experts_per_tok
    assert (ranked[:, used - 1] - ranked[:, used]).min() > 0.3 * ranked.std(-1).mean()


def test_nvfp4_experts_agree_with_transformers(tmp_path):
    keys, tensors = gguf_files.read(MIXTURE)
    plain = dict(tensors)
    rng = np.random.default_rng(1)
    nvfp4 = gguf.GGMLQuantizationType.NVFP4
    for name in [name for name in tensors if "_exps" in name]:
        blocks = synth.random_data(synth.Tensor(name, (256, 256, 8), "nvfp4"), rng).reshape(8, 256, -1)
        if "ffn_down" in name:
            blocks[:, :ROUTER_CHANNELS] = 0
        scales = rng.uniform(0.5, 2, 8)
        tensors |= {name: (blocks, nvfp4), name.replace(".weight", ".scale"): gguf_files.floats(scales)}
        plain[name] = gguf_files.floats(gguf.dequantize(blocks, nvfp4) * scales[:, None, None])
    model = oracle.load(str(gguf_files.write(tmp_path / "plain.gguf", keys, plain)))
    prompt = EXPECTED["moe"][1]["tokens"][:100]
    request = {"prompt": prompt, "n_predict": 32, "n_probs": 4, "return_tokens": True, "ignore_eos": True, "seed": 1}
    with Server("-c", "256", model=gguf_files.write(tmp_path / "nvfp4.gguf", keys, tensors)) as server:
        reply = server.post("/completion", request)
    right = log_probabilities(model, prompt + reply["tokens"])
    errors = [
        abs(entry["logprob"] - float(right[position, entry["id"]]))
        for position, step in enumerate(reply["completion_probabilities"], len(prompt) - 1)
        for entry in step["top_logprobs"]
    ]
    assert len(errors) == 128 and max(errors) < 0.3
