"""`obsray demo`."""

import subprocess
import sys


def command() -> None:
    """Run a short job with a retry, an actor restart and a drained node, and show its events."""
    from obsray.cli import demo_job

    cluster_id, retried_task = demo_job.run()

    def show(*arguments: str) -> None:
        print(f"\n$ obsray {' '.join(arguments)}", flush=True)
        subprocess.run([sys.executable, "-m", "obsray", *arguments, "--cluster", cluster_id], check=True)

    show("events", "--severity", "info")
    show("why", retried_task[:8])
    print(
        "\nThe cluster has ended, and its history is kept. Try:\n"
        "  obsray list tasks --filter state=FAILED\n"
        "  obsray why Tally\n"
        '  obsray sql "select label, state, count(*) from tasks group by all"\n'
        "  obsray audit\n"
        "  obsray dashboard"
    )
