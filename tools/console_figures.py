#!/usr/bin/env python3
"""Time a 1920 x 1080 image through a random encoder of the 27B's shape, and decoding while the console watches.

    console_figures.py build/quern 27B.gguf [FLAGS...]

Needs numpy.
"""

import base64
import statistics
import struct
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import synth_gguf as synth
from serving import Server

WIDTH, INNER, BLOCKS, MODEL_WIDTH = 1152, 4304, 27, 5120
TEMPLATE = "{% for part in messages[0].content %}{{ part.text if part.text else '<|image_pad|>' }}{% endfor %}"


def write_projector(path: Path) -> None:
    sizes = {
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "block_count": BLOCKS,
        "attention.head_count": 16,
        "projection_dim": MODEL_WIDTH,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "attention.layer_norm_epsilon": 1e-6,
    }
    layers: dict[str, tuple[int, ...]] = {
        "v.patch_embd": (768, WIDTH),
        "v.post_ln": (WIDTH,),
        "mm.0": (4 * WIDTH, 4 * WIDTH),
        "mm.2": (4 * WIDTH, MODEL_WIDTH),
    }
    block = {
        "ln1": (WIDTH,),
        "ln2": (WIDTH,),
        "attn_qkv": (WIDTH, 3 * WIDTH),
        "attn_out": (WIDTH, WIDTH),
        "ffn_up": (WIDTH, INNER),
        "ffn_down": (INNER, WIDTH),
    }
    layers |= {f"v.blk.{i}.{name}": dims for i in range(BLOCKS) for name, dims in block.items()}
    shapes = {"v.patch_embd.weight.1": (768, WIDTH), "v.position_embd.weight": (WIDTH, 2304)}
    shapes_and_biases = (
        shapes
        | {f"{name}.weight": dims for name, dims in layers.items()}
        | {f"{name}.bias": dims[-1:] for name, dims in layers.items()}
    )
    keys: dict[str, object] = {"general.architecture": "clip", "clip.projector_type": "qwen3vl_merger"}
    with path.open("wb") as out:
        synth.write(
            out,
            keys | {f"clip.vision.{key}": value for key, value in sizes.items()},
            [synth.Tensor(name, dims, "f32") for name, dims in shapes_and_biases.items()],
        )


def screenshot(seed: int) -> str:
    tiles = np.random.default_rng(seed).integers(0, 256, (135, 240, 3), np.uint8)
    rows = np.pad(tiles.repeat(8, 0).repeat(8, 1).reshape(1080, -1), ((0, 0), (1, 0)))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1920, 1080, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    ]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()


def time_images(server: Server) -> None:
    def ask(url: str) -> tuple[float, float]:
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        start = time.perf_counter()
        reply = server.post(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "cache_prompt": False},
        )
        return 1e3 * (time.perf_counter() - start), reply["timings"]["prompt_ms"]

    # The second time, the embeddings are known.
    pairs = [(ask(url), ask(url)) for url in map(screenshot, range(6))][1:]
    whole, encoder = (statistics.median(new[i] - known[i] for new, known in pairs) for i in (0, 1))
    print(
        f"a new screenshot: {encoder:.0f} ms in the encoder, {whole:.0f} ms with decoding and resizing; "
        f"the model then reads it in {pairs[0][1][1]:.0f} ms"
    )


def time_watching(server: Server) -> None:
    watching, done = threading.Event(), threading.Event()

    def poll() -> None:
        while not done.wait(1):
            if watching.is_set():
                server.post("/api/state", {})
                server.post("/api/monitor", {})

    threading.Thread(target=poll).start()
    rates: list[list[float]] = [[], []]
    for turn in range(6):
        watching.set() if turn % 2 else watching.clear()
        rates[turn % 2].append(
            server.post("/completion", {"prompt": [1], "n_predict": 400, "ignore_eos": True})["timings"][
                "predicted_per_second"
            ]
        )
    done.set()
    print(
        f"decoding: {statistics.mean(rates[0]):.1f} tokens/s alone, "
        f"{statistics.mean(rates[1]):.1f} while the console's routes are polled"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_projector(projector := Path(folder) / "mmproj.gguf")
        flags = [
            "-m",
            *sys.argv[2:],
            "--mmproj",
            str(projector),
            "-c",
            "8192",
            "--cache-disk",
            "0",
            "--spec-type",
            "none",
        ]
        with Server(Path(sys.argv[1]), [*flags, "--chat-template", TEMPLATE]) as server:
            time_images(server)
            time_watching(server)


if __name__ == "__main__":
    main()
