"""Run a workload with known answers on three nodes under faults, and check what must hold afterwards.

    python -m tests.chaos --seeds 0-199 --heads 4
    python -m tests.chaos --soak 20
    python -m tests.chaos --heads --seeds 0-49

With `--heads`, it starts PostgreSQL and S3, and each run, or each Nth, kills or pauses the active head and
deletes its disk.

A seed fixes the work and the order, targets and lengths of the faults, but not how processes interleave.
"""

import argparse
import collections
import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.launch import launch, servers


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
        "--soak",
        type=float,
        default=0,
        metavar="MINUTES",
        help="one long run that measures each lasting process",
    )
    parser.add_argument(
        "--heads", nargs="?", type=int, const=1, metavar="N", help="with a standby head and an archive"
    )
    options = parser.parse_args()
    if options.heads and options.soak:
        parser.error("--soak measures daemons that live throughout, so it does not go with --heads")
    with servers() if options.heads else contextlib.nullcontext() as variables:
        run_seeds(options, variables)


def run_seeds(options, variables):
    failed, faults, absences = [], collections.Counter(), []
    for seed in options.seeds:
        folder, began = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-")), time.monotonic()
        with_heads = variables() if options.heads and seed % options.heads == 0 else None
        result = launch(folder, seed, options.soak, with_heads)
        absences += result["absences"]
        made = collections.Counter(name for _, name, _ in result["faults"])
        faults += made
        print(
            f"seed {seed}: {'FAILED' if result['complaints'] else 'ok'} in {time.monotonic() - began:.0f} s; "
            f"{result['events']} events; rounds: {tally(result['rounds'])}; faults: {tally(made)}"
            + "".join(f"; new work after {seconds:.1f} s" for seconds in result["absences"]),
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
    if absences:
        print(
            f"From the loss of a head until a new actor answered: median {statistics.median(absences):.1f} s, "
            f"longest {max(absences):.1f} s, of {len(absences)} losses."
        )
    sys.exit(f"Failed: {' '.join(map(str, failed))}" if failed else 0)


main()
