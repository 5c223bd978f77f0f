"""The IQ, FP4 and ternary types, against the `gguf` package and the formats' formulas."""

import struct

import gguf
import numpy as np
import pytest
import synth_gguf as synth
from harness import ROOT, error_line, quern

TYPES = [name for name, form in synth.FORMATS.items() if form.id >= 16]
SMALL = synth.Shape(4, 256, 256, 2, 1, 16, False)


def write(path, tensors, keys):
    """`tensors` maps a name to its shape, its type's id and its bytes."""
    with open(path, "wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        out.write(b"".join(synth.string(key) + synth.typed(value) for key, value in keys.items()))
        offset = 0
        for name, (dims, kind, data) in tensors.items():
            out.write(synth.string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset))
            offset += data.nbytes + -data.nbytes % 32
        for _, _, data in tensors.values():
            out.write(bytes(-out.tell() % 32) + data.tobytes())
    return path


def model(mix, shape=SMALL):
    rng = np.random.default_rng(1)
    tensors = {}
    for tensor in synth.model_tensors(shape, mix, 512):
        kind = 0 if tensor.type == "f32" else synth.FORMATS[tensor.type].id
        tensors[tensor.name] = (tensor.dims, kind, synth.random_data(tensor, rng))
    return tensors, synth.metadata("small", shape, mix, 512)


def decoded(name, blocks):
    if name not in ("q1_0", "q2_0", "pq2_0"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(synth.FORMATS[name].id))
    scale = blocks[:, :2].copy().view("<f2").astype("f4")
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype("f4")
    return scale * (2 * bits - 1 if name == "q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1)


@pytest.mark.parametrize(("name", "kind"), [*((name, synth.FORMATS[name].id) for name in TYPES), ("pq2_0", 42)])
def test_random_bits_decode_exactly(tmp_path, name, kind):
    form = synth.FORMATS[name]
    blocks = np.random.default_rng(2).integers(0, 256, (1024 * 256 // form.weights, form.bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = decoded(name, blocks)
    unusable = ~np.isfinite(expected).all(axis=1)
    blocks[unusable], expected[unusable] = blocks[~unusable][0], expected[~unusable][0]
    source = write(tmp_path / "a.gguf", {"token_embd.weight": ((1024, 256), kind, blocks)}, model("q4_0")[1])
    quern("quantize", source, tmp_path / "b.gguf", "F32")
    assert np.array_equal(gguf.GGUFReader(tmp_path / "b.gguf").tensors[0].data.ravel(), expected.ravel())


def divergence(first, second, *flags):
    text = ROOT / "README.md"
    report = quern("eval", "-m", first, "-f", text, "-c", "96", "--chunks", "1", *flags, "--against", "-m", second)
    return float(report.stdout.split("mean KL: ")[1].split()[0])


def with_scales(tensors):
    """The same weights with a scale for each matrix, and as plain floats."""
    scaled, plain = dict(tensors), dict(tensors)
    for name, (dims, kind, data) in tensors.items():
        if kind == synth.FORMATS["nvfp4"].id:
            scales = np.random.default_rng(len(scaled)).uniform(0.3, 2, dims[2:] or 1).astype("f4")
            scaled[name.replace(".weight", ".scale")] = (scales.shape, 0, scales)
            plain[name] = (dims, 0, decoded("nvfp4", data).reshape(len(scales), -1) * scales[:, None])
    return scaled, plain


@pytest.mark.parametrize("experts", [0, 8])
def test_nvfp4_scales_of_tensors_and_of_experts(tmp_path, experts):
    tensors, keys = model("nvfp4", SMALL._replace(experts=experts))
    scaled, plain = with_scales(tensors)
    paths = [write(tmp_path / f"{i}.gguf", weights, keys) for i, weights in enumerate((scaled, tensors, plain))]
    assert divergence(paths[0], paths[2]) < 0.002 < 0.02 < divergence(paths[1], paths[2])
    assert divergence(paths[0], paths[2], "--quantize", "F32") < 1e-5


@pytest.mark.parametrize(("mix", "name"), [("q4_0", "blk.1.ffn_up.scale"), ("nvfp4", "blk.1.ffn_up_exps.scale")])
def test_a_scale_on_another_type_or_on_nothing_is_refused(tmp_path, mix, name):
    tensors, keys = model(mix)
    tensors[name] = ((1,), 0, np.ones(1, "f4"))
    assert name in error_line("run", "-m", write(tmp_path / "a.gguf", tensors, keys), "-p", "a")


def test_joined_gate_and_up_experts_and_their_mtp_layer(tmp_path):
    tensors, keys = model("iq4_xs", SMALL._replace(experts=12))
    joined = dict(tensors)
    for layer in range(5):
        (_, kind, gate), (_, _, up) = (joined.pop(f"blk.{layer}.ffn_{half}_exps.weight") for half in ("gate", "up"))
        both = np.concatenate([gate.reshape(12, -1), up.reshape(12, -1)], axis=1)
        joined[f"blk.{layer}.ffn_gate_up_exps.weight"] = ((256, 512, 12), kind, both)

    def answer(weights, *flags):
        path = write(tmp_path / "a.gguf", weights, keys)
        return quern("run", "-m", path, "-p", "Hello", "--temp", "0", "-n", "24", "-c", "512", *flags).stdout

    plain = answer(tensors, "--spec-type", "none")
    assert len(set(plain.split())) > 5
    assert answer(joined, "--spec-type", "draft-mtp", "--draft-min", "3", "--no-mmap") == plain
