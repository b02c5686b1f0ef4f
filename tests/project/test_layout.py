"""Rules of the source's layout that import-linter cannot state."""

import ast
import functools
import graphlib
import re
import shutil

from tests.support.programs import ROOT, run_script

SLOW_OR_OPTIONAL = {
    "PIL", "asyncio", "ax", "bayes_opt", "cloudpickle", "duckdb", "fastapi", "google", "grpc", "gymnasium",
    "httptools", "hyperopt", "jinja2", "kubernetes", "nevergrad", "numpy", "opentelemetry", "optuna", "pandas",
    "pathspec", "prometheus_client", "psutil", "pyarrow", "pynvml", "ray", "rich", "sqlite3", "ssl", "starlette",
    "structlog", "tensorflow", "torch", "urllib3", "uvicorn", "uvloop", "websockets", "yaml",
    "annotationlib", "http.client", "importlib.metadata", "obsray.wire.protos",
    "http", "platformdirs", "pyarrow.orc", "daft", "dask", "modin", "tensorboardX", "obsray.api.tensors",
    "apprise", "obstore.exceptions", "obstore.store", "pdb", "readline",
}  # fmt: skip
"""Each is an extra, or takes over about 10 ms to import. Their submodules count one by one."""
SLOW_LINES = 2000
"""Our own modules count as slow if they bring in this many lines that are not loaded anyway."""


def _name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCE = {
    _name(path): path.read_text() for path in (ROOT / "obsray").rglob("*.py") if "_pb2" not in path.name
}


@functools.cache
def tree(module):
    return ast.parse(SOURCE[module])


def _imports(node, in_function=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((alias.name, in_function) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            for alias in child.names:
                whole = f"{child.module}.{alias.name}"
                yield (whole if whole in SOURCE else child.module or ""), in_function
        elif isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        elif isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from _imports(
                child, in_function or isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)
            )


@functools.cache
def imports(module):
    """Each module that it imports, and whether inside a function."""
    return sorted(set(_imports(tree(module)))) if module in SOURCE else []


@functools.cache
def loaded_with(module):
    found, todo = set(), [module]
    while todo:
        if (name := todo.pop()) and name not in found:
            found.add(name)
            todo += [name.rpartition(".")[0], *(each for each, later in imports(name) if not later)]
    return found


def is_slow(name, importer):
    added = loaded_with(name) - loaded_with(importer)
    lines = sum(SOURCE.get(each, "").count("\n") for each in added)
    outside = added | {each.partition(".")[0] for each in added}
    return lines > SLOW_LINES or not SLOW_OR_OPTIONAL.isdisjoint(outside)


def test_an_import_inside_a_function_is_of_something_slow_or_optional():
    needless = [
        f"{module}: {name}"
        for module in SOURCE
        for name, later in imports(module)
        if later and not is_slow(name, module)
    ]
    assert not needless, "\n".join(needless)


def test_modules_import_each_other_in_no_circle_even_inside_functions():
    graph = {module: {name for name, _ in imports(module) if name != module} for module in SOURCE}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(SOURCE)


def _holds_state(kind):
    assigned = (
        node for node in ast.walk(kind) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store
    )
    return any(getattr(node.value, "id", "") == "self" for node in assigned)


def test_each_class_that_holds_state_says_what_it_is_for():
    silent = [
        f"{module}.{kind.name}"
        for module in SOURCE
        for kind in ast.walk(tree(module))
        if isinstance(kind, ast.ClassDef) and not ast.get_docstring(kind) and _holds_state(kind)
    ]
    assert not silent, "\n".join(silent)


def test_the_core_names_no_library():
    libraries = {name.split(".")[1] for name in SOURCE if name.endswith(".observability")}
    mention = re.compile(rf"obsray[./]({'|'.join(libraries)})\b")
    core = (
        "base",
        "telemetry",
        "wire",
        "history",
        "runtime",
        "aggregator",
        "api",
        "events",
        "explain",
        "dashboard",
    )
    assert len(libraries) >= 7
    assert not [
        name for name in SOURCE if name.partition(".")[2].startswith(core) and mention.search(SOURCE[name])
    ]


def test_a_library_is_one_folder(tmp_path):
    shutil.copytree(ROOT / "obsray", tmp_path / "obsray", copy_function=shutil.copy2)
    shutil.copytree(ROOT / "tests/project/oven", tmp_path / "obsray/oven")
    program = """
        import urllib.request, obsray
        from obsray import oven

        def page(path):
            request = urllib.request.Request(f"http://{url}{path}", headers={"Authorization": "Bearer secret"})
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()

        url = obsray.init(num_cpus=1).dashboard_url
        obsray.get(obsray.remote(oven.bake).remote("rye", minutes=90))
        print([event.name for event in obsray.events.query(entity="loaf")])
        print(obsray.why("rye").summary)
        print(*(problem.reason for problem in obsray.why().problems))
        print('href="./oven"' in page("/"), "rye" in page("/oven"))
    """
    done = run_script(program, tmp_path, env={"PYTHONPATH": str(tmp_path), "OBSRAY_TOKEN": "secret"})
    assert done.stdout.splitlines() == [
        "['loaf.baking', 'loaf.failed']", "The loaf rye was baked for 90 minutes.", "BURNT OVERBAKING", "True True",
    ]  # fmt: skip


def test_a_faulty_library_is_reported_and_hides_no_other_answer_or_page(tmp_path):
    shutil.copytree(ROOT / "obsray", tmp_path / "obsray", copy_function=shutil.copy2)
    shutil.copytree(ROOT / "tests/project/oven", tmp_path / "obsray/oven")
    (tmp_path / "obsray/oven/observability/pages.py").write_text("import flour")
    program = """
        import urllib.request, obsray

        url = obsray.init(num_cpus=1).dashboard_url
        obsray.events.record("loaf.failed", "1", label="rye")  # Its explainer needs the minutes.
        obsray.wait([obsray.remote(lambda: 1 / 0).remote()])
        request = urllib.request.Request(f"http://{url}/", headers={"Authorization": "Bearer secret"})
        assert b"ZeroDivisionError" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
        print(*(problem.summary for problem in obsray.why().problems))
    """
    told = run_script(program, tmp_path, env={"PYTHONPATH": str(tmp_path), "OBSRAY_TOKEN": "secret"}).stdout
    for words in ("ZeroDivisionError", "rye", "loaf explainer failed: KeyError", "No module named 'flour'"):
        assert words in told
