"""Which of the names that Ray marks as stable exist in obsray.

    python -m benchmarks.ray_names            the table, and the names that we lack
    python -m benchmarks.ray_names --docs     write the table to docs/ray-compatibility.md
    python -m benchmarks.ray_names --read     read Ray again (`make peers`), and rewrite ray_names.json

A name is a class, function or method that Ray's source marks with `@PublicAPI` and does not call alpha or
beta. It is counted once, at the shortest path from which a program can import it. Ray's command line is left
out. `ray_names.json` also holds the parameters of Ray's public names, for tests/project/test_options.py.
"""

import ast
import importlib
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
SAVED = HERE / "ray_names.json"
PAGE = HERE.parent / "docs/ray-compatibility.md"

_EXPORTING = ("job_submission", "train.torch", "train.xgboost", "train.lightgbm", "runtime_context")
"""Modules that export names which are defined in another part of Ray's tree."""
_HIDDEN = re.compile(r"\._|\.v2\b|^ray\.(dashboard|scripts|air\.(config|result))|_cli\b|\.check_open_ports")
_UNMARKED = (
    "data.DataContext", "data.ExecutionOptions", "data.ExecutionResources", "train.ScalingConfig",
    "train.FailureConfig", "tune.RunConfig", "tune.FailureConfig", "tune.CheckpointConfig", "util.ActorPool",
    "util.queue.Queue", "util.multiprocessing.Pool", "util.metrics.Counter", "util.metrics.Gauge",
    "util.metrics.Histogram", "cluster_utils.Cluster", "experimental.tqdm_ray.tqdm", "autoscaler.sdk.request_resources",
    "util.state.list_tasks", "util.state.list_actors", "util.state.get_log", "util.state.summarize_tasks",
    "tune.search.optuna.OptunaSearch", "tune.search.hyperopt.HyperOptSearch", "tune.search.ax.AxSearch",
    "tune.search.bayesopt.BayesOptSearch", "tune.search.nevergrad.NevergradSearch", "tune.search.bohb.TuneBOHB",
    "rllib.algorithms.ppo.PPOConfig", "rllib.algorithms.dqn.DQNConfig",
)  # fmt: skip
"""Names that Ray's documentation shows, and that have no mark of their own."""
AREAS = {
    "LLM serving and batch inference": r"(data|serve)\.llm\.",
    "RLlib's helpers and older API": r"rllib\.(?!algorithms\.Algorithm\b|callbacks\.)",
    "Data": r"data\.",
    "Serve": r"serve\.",
    "Train": r"train\.",
    "Tune": r"tune\.",
    "RLlib's algorithms": r"rllib\.",
    "Jobs": r"job_submission\.",
    "Core": r"",
}
"""A name belongs to the first area that matches."""
APART = tuple(AREAS)[:2]
"""Areas that obsray does not set out to cover. The table gives the total with and without them."""


def _marked(body: list[ast.stmt]) -> Iterator[tuple[ast.FunctionDef | ast.ClassDef, bool]]:
    """Each definition that is marked as public, and whether as stable."""
    for node in body:
        for mark in map(ast.unparse, getattr(node, "decorator_list", ())):
            if re.match(r"(\w+\.)*PublicAPI\b", mark) and not node.name.startswith("_"):
                yield node, not re.search("alpha|beta", mark)


def _attribute(module: str, name: str) -> object:
    try:
        return getattr(importlib.import_module(module), name, None)
    except Exception:  # It needs a library that is not installed.
        return None


def _shortest_path(module: str, name: str) -> tuple[str, object] | None:
    parts = module.replace(".v2.", ".").split(".")
    homes = [".".join(parts[:end]) for end in range(1, len(parts))] + [f"ray.{each}" for each in _EXPORTING]
    if module.startswith("ray.air."):
        homes += ["ray.tune", "ray.train"]
    for home in (each for each in homes if not _HIDDEN.search(each)):
        found = _attribute(home, name)
        # Train has two versions of many names, and exports one of them.
        library = ".".join(parts[: 2 if parts[1] == "train" else len(parts)])
        origin = getattr(found, "__module__", None) or ""
        if found is not None and (origin.startswith(library) or found is _attribute(module, name)):
            return f"{home}.{name}", found
    return None if _HIDDEN.search(module) else (f"{module}.{name}", _attribute(module, name))


def _parameters(function: object) -> str:
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    return " ".join(
        p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self"
    )


def _parameters_within(path: str, value: object) -> dict[str, str]:
    members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
    return {path: _parameters(value)} | {
        f"{path}.{name}": _parameters(each) for name, each in members if name[0] != "_"
    }


def _is_covered(path: str) -> bool:
    return not re.match(
        r"(data|serve)\.llm\.|rllib\.(?!algorithms|callbacks|core)|data\.dataset\.Materialized", path
    )


def read_ray() -> dict[str, object]:
    """In Ray's interpreter."""
    import ray

    root, stable, parameters = Path(ray.__file__).parent, set(), {}
    for file in sorted(root.rglob("*.py")):
        if "@PublicAPI" not in (source := file.read_text()):
            continue
        module = ".".join(("ray", *file.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        body = ast.parse(source).body
        marks = {node.name: is_stable for node, is_stable in _marked(body)}
        for node in body:
            methods = list(_marked(node.body)) if isinstance(node, ast.ClassDef) else []
            if not (getattr(node, "name", None) in marks or methods):
                continue
            if (place := _shortest_path(module, node.name)) is None:
                continue
            path, value = place[0].removeprefix("ray."), place[1]
            stable |= {path} if marks.get(node.name) else set()
            stable |= {f"{path}.{method.name}" for method, is_stable in methods if is_stable}
            parameters |= _parameters_within(path, value)
    for path in _UNMARKED:
        parameters |= _parameters_within(path, _attribute(*f"ray.{path}".rsplit(".", 1)))
    from ray._common.ray_option_utils import valid_options

    parameters["remote"] = " ".join(valid_options)
    return {
        "version": ray.__version__,
        "stable": sorted(stable),
        "parameters": {
            path: names for path, names in sorted(parameters.items()) if names and _is_covered(path)
        },
    }


def ours(path: str) -> object:
    """What obsray has at that path, or None."""
    found, module = importlib.import_module("obsray"), "obsray"
    for part in path.split("."):
        try:
            if inspect.isfunction(found):  # `util.placement_group` is a function and a module.
                found = importlib.import_module(module)
            module = f"{module}.{part}"
            found = getattr(found, part, None) or importlib.import_module(module)
        except ModuleNotFoundError as error:
            return None if (error.name or "").startswith("obsray") else _unimportable(module, path)
    return found


def _unimportable(module: str, path: str) -> object:
    """A module whose library is not installed here. True if its source defines the name."""
    file = HERE.parent / module.replace(".", "/")
    source = (file / "__init__.py" if file.is_dir() else file.with_suffix(".py")).read_text()
    return bool(re.search(rf"\b{path.rpartition('.')[2]}\b", source)) or None


def lacking() -> dict[str, tuple[int, list[str]]]:
    """For each area, how many stable names Ray has, and those that obsray lacks."""
    names: dict[str, list[str]] = {area: [] for area in AREAS}
    for path in json.loads(SAVED.read_text())["stable"]:
        names[next(area for area, start in AREAS.items() if re.match(start, path))].append(path)
    order = [*reversed([area for area in AREAS if area not in APART]), *APART]
    return {area: (len(names[area]), [path for path in names[area] if ours(path) is None]) for area in order}


def table(found: dict[str, tuple[int, list[str]]]) -> str:
    def row(title: str, areas: list[str], detail: str = "") -> str:
        total, missing = sum(found[area][0] for area in areas), sum(len(found[area][1]) for area in areas)
        return f"| {title} | {total - missing} of {total} ({(total - missing) / total:.0%}) | {detail} |"

    covered = [area for area in found if area not in APART]
    return "\n".join([
        "| Area | Stable names that exist | Missing |",
        "| --- | --- | --- |",
        *(row(area, [area], ", ".join(f"`{path}`" for path in found[area][1])) for area in covered),
        row("**These together**", covered),
        *(row(area, [area], "The script lists them.") for area in APART),
        row("**All of Ray**", list(found)),
    ])  # fmt: skip


def page_with(text: str) -> str:
    return re.sub(r"(?m)^\| Area \| Stable names.*\n(\|.*\n)*", lambda _: text + "\n", PAGE.read_text())


def main() -> None:
    if sys.argv[1:] == ["ray"]:
        SAVED.write_text(json.dumps(read_ray(), indent=0) + "\n")
        return
    if "--read" in sys.argv:
        from benchmarks import harness

        with harness.quiet_environment() as env:
            python = harness.peer_python() or sys.exit("Ray is not installed: run `make peers`")
            subprocess.run([python, "-P", __file__, "ray"], env=env, check=True)
    found = lacking()
    if "--docs" in sys.argv:
        PAGE.write_text(page_with(table(found)))
    print(table(found))
    for area in APART:
        print(f"\nMissing from {area}:", *found[area][1], sep="\n  ")


if __name__ == "__main__":
    main()
