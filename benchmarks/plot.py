"""Draws docs/speed.png from the `narrow` section of hopper.py's results.

Usage: python benchmarks/plot.py benchmarks/results/hopper.json docs/speed.png
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

PEERS = {"Humming": "Humming, on the same format", "cuBLAS": "cuBLAS, on bf16 weights"}


def main(results, image):
    report, ratios = json.loads(Path(results).read_text()), defaultdict(lambda: defaultdict(list))
    for result in report["narrow"]:
        format, m = re.search(r"x (\w+), (\d+)", result["workload"]).groups()
        seconds = {name: timing["seconds"] for name, timing in result["timings"].items()}
        for peer in PEERS:
            best = min(time for name, time in seconds.items() if name.startswith(peer))
            ratios[peer, format][int(m)].append(best / seconds["anygemm"])

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"Speed-up on an {report['machine']['device']}: geometric mean of five shapes")
    panels = dict(zip(PEERS, figure.subplots(1, 2, sharey=True), strict=True))
    for (peer, format), by_m in ratios.items():
        axes = panels[peer]
        axes.semilogx(by_m.keys(), [*map(geometric_mean, by_m.values())], ".-", label=format)
        axes.set_xticks(list(by_m), map(str, by_m))
    for peer, axes in panels.items():
        axes.axhline(1, color="gray", linewidth=0.8)
        axes.set(title=f"over {PEERS[peer]}", xlabel="M, rows of bf16 activations", ylim=(0, 3.2))
        axes.minorticks_off()
    panels["cuBLAS"].legend(frameon=False)
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
