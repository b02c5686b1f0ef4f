"""This checkout beside an earlier commit, in turns: python -m benchmarks.compare COMMIT [core|data|serve]

Both run this checkout's benchmark programs. A ratio above 1 means that this checkout is faster.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import harness, workloads

ROOT = Path(__file__).parents[1]
NAMES = {"core": list(workloads.ALL), "data": ["sum", "groupby", "sort"], "serve": ["http", "calls"]}


def check_out(commit, folder, *more):
    archive = subprocess.run(
        ["git", "archive", commit, "obsray", "exporters", *more], cwd=ROOT, check=True, stdout=subprocess.PIPE
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    shutil.copytree(harness.HERE, folder / "benchmarks", ignore=shutil.ignore_patterns(".*"))
    for root in (folder, ROOT):
        subprocess.run([sys.executable, "-m", "compileall", "-q", root / "obsray"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("program", nargs="?", choices=["core", "data", "serve"], default="core")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check_out(args.commit, earlier := Path(temporary))
        names = args.only or NAMES[args.program]
        arguments = [args.seconds, *names]
        if args.program == "data":
            from benchmarks.data import write_input

            write_input(earlier / "input", 5_000_000)
            arguments = ["time", earlier / "input", 5, *names]
        if args.program == "serve":
            arguments = ["traffic", round(args.seconds)]
        runs = {ROOT: [], earlier: []}
        for turn in range(args.rounds):
            for root in (ROOT, earlier) if turn % 2 else (earlier, ROOT):
                runs[root].append(
                    harness.run(root / "benchmarks" / f"{args.program}.py", "obsray", *arguments)
                )
    rows, unit = [], "s" if args.program == "data" else "/s"
    for name in names:
        now, before = ([run[name] for run in runs[root]] for root in (ROOT, earlier))
        ratios = sorted(a / b if unit == "/s" else b / a for a, b in zip(now, before, strict=True))
        medians = (harness.figure(statistics.median(each)) for each in (now, before))
        rows.append(
            (name, *medians, f"{statistics.median(ratios):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}")
        )
    harness.print_table(("Work", f"Now, {unit}", f"{args.commit}, {unit}", "Median ratio", "Range"), rows)


if __name__ == "__main__":
    main()
