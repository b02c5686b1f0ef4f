"""Run a workload with known answers on three nodes under faults, and check what must hold afterwards.

    python -m tests.chaos --seeds 0-99
    python -m tests.chaos --soak 20

A seed fixes the work and the order, targets and lengths of the faults, but not how processes interleave.
"""

import argparse
import collections
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.launch import launch


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def tally(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=seeds, default=range(1), metavar="A-B", help="both included")
    parser.add_argument(
        "--soak", type=float, default=0, metavar="MINUTES", help="one long run that measures each daemon"
    )
    options = parser.parse_args()
    failed, faults = [], collections.Counter()
    for seed in options.seeds:
        folder, began = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-")), time.monotonic()
        result = launch(folder, seed, options.soak)
        made = collections.Counter(name for _, name, _ in result["faults"])
        faults += made
        print(
            f"seed {seed}: {'FAILED' if result['complaints'] else 'ok'} in {time.monotonic() - began:.0f} s; "
            f"{result['events']} events; rounds: {tally(result['rounds'])}; faults: {tally(made)}",
            flush=True,
        )
        if result["complaints"]:
            failed.append(seed)
            print(*(f"  {at:5.1f} s {name} {what}" for at, name, what in result["faults"][-20:]), sep="\n")
            print(
                *result["complaints"][:10], f"The history and the driver's output are in {folder}", sep="\n"
            )
        else:
            shutil.rmtree(folder)
    print(f"{len(options.seeds) - len(failed)} of {len(options.seeds)} passed. Faults: {tally(faults)}")
    sys.exit(f"Failed: {' '.join(map(str, failed))}" if failed else 0)


main()
