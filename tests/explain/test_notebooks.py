"""A session in real IPython."""

import json

from tests.support.programs import require_module, run_script

require_module("IPython")

SESSION = r'''
import importlib, json, os, pathlib, sys, time
from IPython.core.interactiveshell import InteractiveShell

sys.dont_write_bytecode = True
shell, seen = InteractiveShell.instance(), {}

def cell(source):
    result = shell.run_cell(source, store_history=True)
    result.raise_error()
    return result.result

def edit(number):
    pathlib.Path("helper.py").write_text(
        f"import obsray\ndef answer():\n    return {number}\n@obsray.remote\ndef task():\n    return -{number}\n"
    )
    os.utime("helper.py", (time.time() + number,) * 2)

def html(source):
    return shell.display_formatter.format(cell(source))[0]["text/html"]

edit(1)
shell.user_ns["edit"] = edit
cell("import importlib, obsray")
seen["context"] = html("obsray.init(num_cpus=1)")
seen["token"] = cell("obsray.events.open_history().folder.token()")
cell("""
import helper
from helper import task
@obsray.remote
def ask():
    import helper
    return helper.answer()
@obsray.remote
class Asker:
    def ask(self):
        return helper.answer()
def everything():
    asker = Asker.remote()
    return obsray.get([ask.remote(), helper.task.remote(), asker.ask.remote()])
""")
seen["first"] = cell("everything()")
seen["reloaded"] = cell("edit(2); importlib.reload(helper); everything()")
seen["old"] = cell("obsray.get(task.remote())")
cell("%load_ext autoreload")
cell("%autoreload 2")
edit(3)
seen["autoreloaded"] = cell("everything()")

cell("""
@obsray.remote(name="<img src=x>")
def bad():
    raise ValueError("<script>alert(1)</script>")
ref = bad.remote()
obsray.wait([ref])
failures = obsray.events.query(name="task.failed")
""")
seen["pages"] = [html(source) for source in ("obsray.why(ref)", "obsray.why()", "failures")]
seen["left"] = cell("len(list(failures))")

cell("obsray.shutdown(); obsray.init(num_cpus=1, runtime_env={'working_dir': '.'})")
seen["uploaded"] = [cell("obsray.get(ask.remote())"), edit(4), cell("obsray.get(ask.remote())")]
print("\n" + json.dumps(seen))
'''


def test_answers_are_html_and_an_edited_module_runs_in_its_new_form(tmp_path):
    (folder := tmp_path / "notebook").mkdir()
    done = run_script(SESSION, folder, cwd=folder, env={"IPYTHONDIR": str(tmp_path / "ipython")})
    seen = json.loads(done.stdout.splitlines()[-1])
    assert [seen[key] for key in ("first", "reloaded", "autoreloaded")] == [[n, -n, n] for n in (1, 2, 3)]
    assert seen["uploaded"] == [3, None, 4]
    assert done.stderr.count("helper has been edited") == 3
    assert seen["old"] == -1 and done.stderr.count("this is task as it was before helper was reloaded") == 1
    assert "Dashboard" in seen["context"] and seen["token"] not in seen["context"]
    for page in seen["pages"]:
        assert "&lt;script&gt;alert(1)" in page and "&lt;img src=x&gt;" in page
        assert "<script" not in page and "<img" not in page
    assert seen["left"] == 1
