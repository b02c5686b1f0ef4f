"""Follows the tutorial as a reader would: saves each program, types each command, and compares the output."""

import os
import re
import subprocess
import sys

from tests.docs.blocks import fenced
from tests.support.programs import ROOT


def shows(output, expected):
    """Whether the output has these lines in this order. Spacing is free, and `...` stands for anything."""
    rest = " ".join(output.split())
    for piece in re.split(r"\.\.\.|\n", expected):
        if piece := " ".join(piece.split()):
            _, found, rest = rest.partition(piece)
            if not found:
                return False
    return True


def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    env = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    typed = []
    for language, text in fenced(ROOT / "docs/tutorial.md"):
        if language == "py":
            (tmp_path / text.split()[1]).write_text(text)
            continue
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, _, expected = step.partition("\n")
            done = subprocess.run(
                command, shell=True, cwd=tmp_path, env=env, text=True, timeout=120,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
            assert shows(done.stdout, expected), f"$ {command}\n{done.stdout}"
            fails = command.startswith("python") and "Error" in expected
            assert done.returncode == int(fails), f"$ {command}\n{done.stdout}"
            typed.append(command)
    assert "obsray why total" in typed
