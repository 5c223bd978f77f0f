"""GGUF files that the `gguf` package wrote, ordinary and broken."""

import shutil
import struct

import gguf
import gguf_files
import numpy as np
import pytest
from harness import GREETING, ROOT, TINY, error_line, quern

Type = gguf.GGUFValueType


def rewrite(path, keys=None, keep=lambda name: True, **options):
    stored_keys, tensors = gguf_files.read(TINY)
    kept = {name: tensor for name, tensor in tensors.items() if keep(name)}
    return gguf_files.write(path, stored_keys | (keys or {}), kept, **options)


def answer(path, *flags):
    return quern("run", "-m", path, "-p", "Hello", "--temp", "0", *flags).stdout.strip()


def refusal(path):
    return error_line("run", "-m", path, "-p", "Hello")


def test_three_rope_sections_an_absent_mtp_layer_and_other_integer_widths(tmp_path):
    keys = {
        "qwen35.rope.dimension_sections": ([11, 11, 10], Type.ARRAY, Type.UINT16),
        "qwen35.block_count": (9, Type.UINT64),
        "qwen35.attention.head_count": (12, Type.INT8),
        "qwen35.attention.head_count_kv": ([0, 0, 0, 2, 0, 0, 0, 2, 2], Type.ARRAY, Type.INT32),
    }
    assert answer(rewrite(tmp_path / "a.gguf", keys, lambda name: not name.startswith("blk.8."))) == GREETING


def test_a_path_with_spaces_and_accents(tmp_path):
    assert answer(shutil.copy(TINY, tmp_path / "mon modèle 模型.GGUF")) == GREETING


def test_split_files_and_a_missing_part(tmp_path):
    rewrite(tmp_path / "m.gguf", split_max_tensors=50)
    assert answer(tmp_path / "m-00002-of-00003.gguf") == GREETING
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    assert "m-00003-of-00003.gguf" in refusal(tmp_path / "m-00001-of-00003.gguf")


def patched(offset_from, offset, value):
    data = bytearray(TINY.read_bytes())
    at = data.index(offset_from) + len(offset_from) + offset
    data[at : at + len(value)] = value
    return bytes(data)


@pytest.mark.parametrize(
    "contents, cause",
    [
        (lambda: b"", "is empty"),
        (lambda: TINY.read_bytes()[:5000], "truncated"),
        (lambda: TINY.read_bytes()[:-5000], "truncated"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (lambda: b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (lambda: patched(b"GGUF", 4, struct.pack("<Q", 2**62)), "m.gguf"),
        (lambda: patched(b"token_embd.weight", 4, struct.pack("<QQ", 2**40, 2**40)), "token_embd.weight"),
        (lambda: patched(b"token_embd.weight", 12, struct.pack("<Q", 0)), "token_embd.weight"),
        (lambda: patched(b"token_embd.weight", 20, struct.pack("<I", 15)), "Q8_K"),
        (lambda: patched(b"token_embd.weight", 20, struct.pack("<I", 43)), "--fp8-as-q8"),
        (lambda: patched(b"token_embd.weight", 20, struct.pack("<I", 999)), "999"),
        (lambda: (ROOT / "tests/fixtures/tiny-mmproj-f16.gguf").read_bytes(), "vision projector"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, contents, cause):
    (tmp_path / "m.gguf").write_bytes(contents())
    assert cause in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"general.architecture": ("mamba",)}, "mamba"),
        ({"qwen35.block_count": (2**40, Type.UINT64)}, "qwen35.block_count"),
        ({"qwen35.feed_forward_length": (1024, Type.UINT32)}, "ffn_gate"),
        ({"qwen35.attention.head_count": ("twelve", Type.STRING)}, "head_count"),
        ({"tokenizer.chat_template": ("{% if %}", Type.STRING)}, "line 1"),
    ],
)
def test_a_bad_key_is_named(tmp_path, keys, cause):
    assert cause in refusal(rewrite(tmp_path / "m.gguf", keys))


@pytest.mark.parametrize("recipe", "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_S q4_k_m Q5_K_M Q6_K".split())
def test_the_gguf_package_decodes_our_blocks_as_we_do(tmp_path, recipe):
    assert quern("quantize", TINY, tmp_path / "q.gguf", recipe).returncode == 0
    assert quern("quantize", tmp_path / "q.gguf", tmp_path / "f.gguf", "F32").returncode == 0
    files = (gguf.GGUFReader(path).tensors for path in (TINY, tmp_path / "q.gguf", tmp_path / "f.gguf"))
    for original, quantised, widened in zip(*files, strict=True):
        theirs = gguf.dequantize(quantised.data, quantised.tensor_type)
        np.testing.assert_allclose(widened.data, theirs, rtol=1e-6, atol=1e-7)
        assert np.corrcoef(theirs.ravel(), gguf.dequantize(original.data, original.tensor_type).ravel())[0, 1] > 0.9
