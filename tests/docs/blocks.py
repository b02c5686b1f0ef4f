"""The fenced code blocks of a page."""

import re

from tests.support.programs import require_module, run_script

_EXTRAS = {"torch": "torch", "rllib": "gymnasium", "optuna": "optuna", "sklearn": "sklearn"}


def fenced(page):
    """Each block's language and text, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in fenced(page) if language in languages]


def run_example(source, folder, **env):
    for word, module in _EXTRAS.items():
        if word in source:
            require_module(module)
    return run_script(source, folder, cwd=folder, env={"HOME": str(folder), **env}, timeout=170)
