"""No option is accepted and ignored: it works, only tunes Ray's internals, or raises an error that names it."""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import re
import textwrap
from fnmatch import fnmatchcase

import pytest

from benchmarks import ray_names
from tests.project import options
from tests.support.programs import ROOT

RAY = {path: names.split() for path, names in json.loads(ray_names.SAVED.read_text())["parameters"].items()}
PACKAGES = [module.name for module in pkgutil.iter_modules(options.__path__)]
LIBRARIES = ("data", "serve", "train", "tune", "rllib")
HOOK = re.compile(
    r"\.(on_\w+|after_\w+|log_trial_\w+|should_report|set_search_properties|setup|choose_trial_to_run)$"
)
"""Methods that obsray calls and users define. Their parameters are not options."""


def package_of(path):
    return first if (first := path.partition(".")[0]) in LIBRARIES else "core"


def listed(table, path):
    return {name for key, names in table.items() if fnmatchcase(path, key) for name in names.split()}


@functools.cache
def attributes_read():
    """Every attribute that the source reads, and every word that it holds as a string, as for `getattr`."""
    source = "\n".join(file.read_text() for file in (ROOT / "obsray").rglob("*.py"))
    return set(re.findall(r"\.(\w+)\b(?! = )", source)) | set(re.findall(r'"(\w+)"', source))


def unread(value, names):
    """Those of its parameters that it never looks at."""
    if (
        dataclasses.is_dataclass(value)
        or hasattr(value, "__struct_fields__")
        or hasattr(value, "model_fields")
    ):
        return names - attributes_read() - {"extra_data"}  # That is pydantic's name for its `**` parameter.
    try:
        (tree,) = ast.parse(
            textwrap.dedent(inspect.getsource(value.__init__ if inspect.isclass(value) else value))
        ).body
    except (OSError, TypeError, SyntaxError):
        return set()
    if not isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
        return set()
    body = tree.body[bool(ast.get_docstring(tree)) :]
    if not body or isinstance(body[0], ast.Raise) or ast.unparse(body[0]) in ("return None", "return False"):
        return set()  # It is there to be overridden.
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return set() if "locals" in used else names - used


def ours(package):
    """Each of Ray's callables that obsray has: its path, itself, its named parameters, and its `**` one."""
    for path in RAY:
        if package_of(path) != package or HOOK.search(path) or not callable(value := ray_names.ours(path)):
            continue
        if inspect.isclass(value) and issubclass(value, enum.Enum | BaseException):
            continue
        if not (getattr(value, "__module__", None) or "").startswith("obsray"):
            continue  # It is inherited from another library's class.
        with contextlib.suppress(ValueError):
            found = inspect.signature(value).parameters.values()
            rest = [each.name for each in found if each.kind is each.VAR_KEYWORD]
            yield path, value, {each.name for each in found} - {"self", *rest}, rest


@pytest.mark.parametrize("package", PACKAGES)
def test_every_option_is_read_or_listed(package):
    lists, faults = importlib.import_module(f"{options.__name__}.{package}"), []
    for path, value, named, rest in ours(package):
        internal, works, refused = (
            listed(each, path) for each in (lists.INTERNAL, lists.WORKS, lists.REFUSED)
        )
        if ignored := unread(value, {*named, *rest}) - internal:
            faults.append(f"{path} never reads {' '.join(sorted(ignored))}")
        if rest and "*" not in refused and (unknown := set(RAY[path]) - named - internal - works - refused):
            faults.append(
                f"{path} takes these through **{rest[0]}, and no list has them: {' '.join(sorted(unknown))}"
            )
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_refused_or_unknown_option_raises_an_error_that_names_it(package, tmp_path, monkeypatch):
    lists, faults = importlib.import_module(f"{options.__name__}.{package}"), []
    monkeypatch.chdir(tmp_path)
    for path, value, named, rest in ours(package):
        if "*" in (names := listed(lists.REFUSED, path)):
            names |= set(RAY[path]) - named - listed(lists.WORKS, path) - listed(lists.INTERNAL, path)
        names = sorted(names & {*named, *RAY[path]}) + ["no_such_option"] * bool(rest)
        calls = [each for key, each in lists.CALLS.items() if fnmatchcase(path, key)]
        if names and not calls:
            faults.append(f"{path} has no entry in CALLS")
        if not calls or (call := calls[0]) is None:
            continue
        for name in names:
            try:
                call(value, **{name: getattr(lists, "VALUE", True)})
                faults.append(f"{path} accepts {name}")
            except (TypeError, ValueError, NotImplementedError) as error:
                if name not in str(error) and f"`{path.rpartition('.')[2]}` is not supported" not in str(
                    error
                ):
                    faults.append(f"{path} does not name {name}: {error}")
    assert not faults, "\n".join(faults)


def test_every_package_has_its_lists():
    assert set(PACKAGES) == {"core", *LIBRARIES}


def test_the_page_has_the_table_of_stable_names():
    """`python -m benchmarks.ray_names --docs` writes it."""
    assert ray_names.table(ray_names.lacking()) in ray_names.PAGE.read_text()
