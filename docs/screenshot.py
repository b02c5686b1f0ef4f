"""Retake `images/dashboard.png` from a real cluster. Needs Playwright and Chromium."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import obsray


@obsray.remote(max_retries=0)
def load_shard(number):
    time.sleep(0.02)
    if number == 400:
        raise FileNotFoundError(f"shard-{number}.parquet")


@obsray.remote
def normalise(shard):
    time.sleep(0.03)


@obsray.remote(num_gpus=1)
def embed():
    pass


def work():
    """Returns the tasks that are still to do."""
    number, rng = 0, random.Random(0)
    for _ in range(20):
        refs = [normalise.remote(load_shard.remote(number := number + 1)) for _ in range(rng.randint(15, 90))]
        obsray.wait(refs, num_returns=len(refs))
    return [normalise.remote(load_shard.remote(0)) for _ in range(200)]


def main():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        obsray.init(num_cpus=4, num_gpus=0, log_to_driver=False)
        link = subprocess.check_output([sys.executable, "-m", "obsray", "dashboard"], text=True).strip()
        page.request.get(link)  # This starts the dashboard's process.
        _unfinished = embed.remote(), work()
        page.goto(link)
        page.screenshot(path=Path(__file__).parent / "images/dashboard.png")
    obsray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["OBSRAY_HOME"] = home
        main()
