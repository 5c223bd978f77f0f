#!/usr/bin/env python3
"""Fill a server's whole context on an NVIDIA GPU, and compare its peak memory with its plan.

    memory_figures.py build/quern [--resume] -m MODEL -c 65536 FLAGS...

Seven short requests run beside the long one. With --resume the server is then restarted, and asked the same again.
"""

import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Server

MEBIBYTE = 1 << 20


def main() -> None:
    program = Path(sys.argv[1])
    flags = [flag for flag in sys.argv[2:] if flag != "--resume"]
    query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits -i 0".split()
    before = int(subprocess.check_output(query))
    watcher = subprocess.Popen([*query, "-lms", "200"], stdout=subprocess.PIPE)
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--cache-dir", folder] if "--resume" in sys.argv else ["--cache-disk", "0"]
        with Server(program, flags) as server, ThreadPoolExecutor(8) as pool:
            plan = server.post("/api/state", {})["model"]["plan"]
            request = {"prompt": random.Random(1).choices(range(256), k=plan["n_ctx"] - 64), "ignore_eos": True}
            requests = [{**request, "prompt": [i] * 100 * i, "n_predict": 20 * i} for i in range(1, 8)] + [request]
            last = list(pool.map(lambda body: server.post("/completion", body), requests))[-1]["timings"]
        watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split())) - before
        cards = [device["planned_bytes"] // MEBIBYTE for device in plan["devices"] if device["name"] != "CPU"]
        print(
            f"{plan['n_ctx']} tokens of {plan['type_k']}, -ub {plan['n_ubatch']}, {plan['drafter']}, "
            f"{plan['host_feed_forward_layers']} layers on the host: "
            f"held {last['prompt_n'] + last['cache_n'] + last['predicted_n']}; "
            f"planned {cards} MiB, peak {peak} MiB ({peak / sum(cards):.1%})"
        )
        if "--resume" in sys.argv:
            with Server(program, flags) as server:
                start = time.monotonic()
                cached = server.post("/completion", {**request, "n_predict": 1})["timings"]["cache_n"]
                print(f"after a restart: {cached} tokens from the disk, in {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    main()
