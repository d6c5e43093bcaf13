"""The command line that the GPU benchmarks share."""

import json
from pathlib import Path

from anygemm.bench import describe_machine


def write_report(sections, path, *names):
    """Runs the named sections, or all of them, and saves the results after each."""
    report = {"machine": describe_machine("cuda")}
    for name in names or sections:
        report[name] = []
        for result in sections[name]():
            report[name].append(result.as_json())
            times = " ".join(
                f"{rival} {t.seconds * 1e6:.1f}" for rival, t in result.timings.items()
            )
            print(f"{result.workload}: {result.plan}: {times}", flush=True)
        Path(path).write_text(json.dumps(report, indent=1) + "\n")
