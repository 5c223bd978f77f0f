#!/usr/bin/env python3
"""Compare speculation with plain decoding on a real model, for rewriting a file and for free prose.

speculation_figures.py build/quern -hf HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0 -dev CPU
"""

import statistics
import sys
from pathlib import Path

from serving import Server

SOURCE = Path(__file__).with_name("serving.py").read_text()
TASKS = {
    "rewriting a file": [
        {
            "role": "user",
            "content": f"```python\n{SOURCE}```\nWrite this file again, with `body` renamed to `payload`.",
        },
        {"role": "assistant", "content": f"```python\n{SOURCE[:60]}"},
    ],
    "free prose": [{"role": "user", "content": "Write a long story about a miller and her daughter."}],
}
ROUNDS = 9


def main() -> None:
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    program, flags = Path(sys.argv[1]), [*sys.argv[2:], *"-c 4096 --cache-disk 0 --no-idle-prefill".split()]
    with Server(program, [*flags, "--spec-type", "none"]) as plain, Server(program, flags) as drafting:
        for name, messages in TASKS.items():
            ratios, drafted, accepted = [], 0, 0
            # The two take turns, since a shared machine's speed drifts.
            for seed in range(ROUNDS):
                temperature = 0.8 if name == "free prose" else 0
                request = {"messages": messages, "max_tokens": 400, "seed": seed, "temperature": temperature}
                before, after = (server.post("/v1/chat/completions", request) for server in (plain, drafting))
                if before["choices"] != after["choices"]:
                    raise SystemExit(f"speculation changed the reply for {name}")
                ratios.append(after["timings"]["predicted_per_second"] / before["timings"]["predicted_per_second"])
                drafted += after["timings"]["draft_n"]
                accepted += after["timings"]["draft_n_accepted"]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name}: {statistics.median(ratios):.2f} times as fast ({spread}); {accepted} of {drafted} accepted")


if __name__ == "__main__":
    main()
