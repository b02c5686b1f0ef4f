"""Eight libraries that are built on Ray, each with a small job, unchanged on obsray and on Ray.

    make library-environments
    python -m benchmarks.libraries [--save] [LIBRARY...]

It fails if the answers differ. `--save` keeps Ray's in `library_jobs/answers.json`, for `make test-integrations`.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

JOBS = harness.HERE / "library_jobs"
ANSWERS = JOBS / "answers.json"
LIBRARIES = ("modin", "daft", "prefect", "hamilton", "flaml", "joblib", "dask", "multiprocessing")
NO_REPORTING = {
    "DO_NOT_TRACK": "true", "SCARF_NO_ANALYTICS": "true", "DAFT_ANALYTICS_ENABLED": "0",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "HAMILTON_TELEMETRY_ENABLED": "false", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1",
}  # fmt: skip
"""Turns off each library's own usage reports."""


def run_job(library: str, python: Path | str, engine: str, **variables: str) -> dict[str, Any]:
    """Its `answer`, the `seconds` of the job, and the `whole` time with imports, start and shutdown."""
    through = ["-m", "obsray", "run"] if engine == "obsray" else []
    with harness.quiet_environment() as env:
        env |= NO_REPORTING | variables
        began = time.perf_counter()
        command = [python, *through, JOBS / f"{library}_job.py"]
        done = subprocess.run(command, env=env, cwd=env["HOME"], capture_output=True, text=True, timeout=400)
    lines = [line for line in done.stdout.splitlines() if line.startswith("ANSWER ")]
    if done.returncode or not lines:
        raise RuntimeError(f"{library} failed on {engine}:\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}")
    found = json.loads(lines[0].removeprefix("ANSWER ")) | {"whole": time.perf_counter() - began}
    if found["engine"].partition(".")[0] != engine:
        raise RuntimeError(f"{library} was to run on {engine}, and used {found['engine']}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=LIBRARIES)
    parser.add_argument("--save", action="store_true")
    args, rows, differ = parser.parse_args(), [], []
    for library in args.libraries:
        ours = run_job(library, Path(sys.prefix, "integrations/bin/python"), "obsray")
        rays = run_job(library, Path(sys.prefix, "integrations-on-ray/bin/python"), "ray")
        if not (same := ours["answer"] == rays["answer"]):
            differ.append(f"{library}: obsray gave {ours['answer']}, and Ray {rays['answer']}")
        times = [harness.figure(each[part]) for part in ("seconds", "whole") for each in (ours, rays)]
        rows.append([library, "the same" if same else "DIFFERENT", *times])
        if args.save:
            saved = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
            ANSWERS.write_text(json.dumps(saved | {library: rays["answer"]}, indent=1) + "\n")
    header = (
        "Library",
        "Answer",
        "Job on obsray, s",
        "Job on Ray, s",
        "Whole on obsray, s",
        "Whole on Ray, s",
    )
    harness.print_table(header, rows)
    sys.exit("\n".join(differ) or None)


if __name__ == "__main__":
    main()
