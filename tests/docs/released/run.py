"""The examples in the docs of the last release (commit 3b36d42) still work. `make test-released` runs this.

Each `.txt` file holds the code blocks of one page, unchanged: do not edit them. `names.list` holds the Python
names that those pages show. `python` blocks are whole programs. `py` blocks are fragments, which run here between
the lines that they take for granted. Commands that read a history are run. The other commands need machines or
services, so only their names and flags are checked.
"""

import re
import shlex
from pathlib import Path

import pytest

from obsray.autoscaler import config as cluster_file
from obsray.serve import config_file as serve_file
from tests.docs.blocks import blocks, run_example
from tests.support.programs import require_module, run_cli, run_script, write_plugin

HERE = Path(__file__).parent
PAGES = sorted(HERE.glob("*.txt"))

# Installers stay offline.
QUIET = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}

# FRAGMENTS stands for the page's `py` blocks.
AROUND = {
    "autoscaler": "import obsray\nobsray.init(num_cpus=1)\nFRAGMENTS",
    "data": """
import obsray.data
class Classifier:
    def __init__(self, name="small"): self.name = name
    def __call__(self, batch): return batch
def download(row): return row
obsray.init(num_cpus=4, num_gpus=4)
images = pages = obsray.data.range(4)
made = []
for line in '''FRAGMENTS'''.splitlines():
    made.append(eval(line).count())
assert made == [4, 4, 4]
""",
    "history": """
import os, obsray
obsray.get(obsray.remote(len).remote("abc"))
obsray.shutdown()
(folder,) = (it.path for it in os.scandir(os.environ["OBSRAY_HOME"]) if it.name[0] != "." and it.is_dir())
FRAGMENTS
assert "task.finished" in set(events["name"])
""",
    "rllib": "FRAGMENTS\nassert config.build_algo().train()['training_iteration'] == 1",
    # This shows only that the options are accepted: the test's installers are offline.
    "runtime-environments": """
import pathlib, obsray
pathlib.Path("requirements.txt").write_text("msgspec")
Model = obsray.remote(type("Model", (), {}))
FRAGMENTS
""",
    "serve": """
import asyncio
from obsray import serve
@serve.deployment
class Model:
    def __call__(self, x): return x
    def predict(self, x): return x
    def generate(self, prompt): yield from prompt
serve.start(http_options={"port": 0})
handle = first = second = serve.run(Model.bind())
x, prompt, response = 1, "abc", handle.remote(1)
lines = '''FRAGMENTS'''.splitlines()
exec("async def main(): return " + lines.pop(1))  # The one line that is for async code.
exec("\\n".join(lines))
assert (asyncio.run(main()), token) == (1, "c")
serve.shutdown()
""",
    "tune": """
from obsray import tune
def objective(config): return {"heads": config["heads"]}
first, second = '''FRAGMENTS'''.split("\\n\\n")
exec(first)
tune.Tuner(objective, param_space=space, run_config=tune.RunConfig(name="my_search")).fit()
exec(second)
assert 1 <= grid[0].metrics["heads"] <= 8
""",
}


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def commands():
    lines = [line for page in PAGES for block in blocks(page, "sh", "console") for line in block.splitlines()]
    found = [re.match(r"(?:\$ )?(?:\w+=\S+ )?obsray (.*)", line) for line in lines]
    return [shlex.split(match[1], comments=True) for match in found if match]


@pages_with("python")
def test_the_programs_run(page, tmp_path):
    run_example("\n\n".join(blocks(page, "python")), tmp_path)


@pages_with("py")
def test_the_fragments_run(page, tmp_path):
    source = "\n".join(blocks(page, "py"))
    if page.stem == "export":
        write_plugin(
            tmp_path, "sqlite_sink", source, "[obsray.exporters]\nsqlite = sqlite_sink:SqliteExporter\n"
        )
        program = """
import sqlite3, obsray
obsray.get(obsray.remote(len).remote("abc"))
obsray.shutdown()
assert ("task.finished",) in sqlite3.connect("events.db").execute("select name from events").fetchall()
"""
        sink = f"sqlite://{tmp_path}/events.db"
        run_example(program, tmp_path, OBSRAY_EXPORTERS=sink, PYTHONPATH=str(tmp_path))
    else:
        run_example(AROUND[page.stem].replace("FRAGMENTS", source), tmp_path, **QUIET)


@pages_with("yaml")
def test_the_config_files_are_accepted(page, tmp_path):
    for text in blocks(page, "yaml"):
        (path := tmp_path / "config.yaml").write_text(text)
        if page.stem == "serve":
            assert [app.name for app in serve_file.read(path).applications] == ["shop"]
        else:
            assert cluster_file.load(str(path)).name in ("demo", "lab", "vision")


def test_the_commands_that_read_a_history_run(tmp_path):
    run_script("import obsray; print(obsray.get(obsray.remote(len).remote('abc')))", tmp_path)
    task = run_cli("sql", "select entity_id from tasks", "--format", "csv").stdout.split()[-1].strip("\"'")
    readers = [words for words in commands() if words[0] in ("events", "list", "sql")]
    assert len(readers) == 10
    for words in readers:
        run_cli(*(task if word == "5be1c07a" else word for word in words))


def test_every_command_and_flag_exists():
    flags = {}
    for words in commands():
        name = tuple(words[: 2 if words[0] == "job" else 1])
        own = shlex.join(words).partition(".py")[0].split()  # What follows a script is the script's.
        flags.setdefault(name, set()).update(word for word in own if re.match(r"--?\w", word))
    for name, wanted in flags.items():
        assert wanted <= set(re.findall(r"--?[\w-]+", run_cli(*name, "--help").stdout)), name


def test_every_name_is_importable(tmp_path):
    for module in ("torch", "gymnasium", "optuna", "ax", "bayes_opt", "hyperopt", "nevergrad"):
        require_module(module)
    source = "import pkgutil, sys\nfor name in sys.argv[1:]: pkgutil.resolve_name(name)"
    run_script(source, tmp_path, *(HERE / "names.list").read_text().split())
