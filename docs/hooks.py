"""What MkDocs adds to the pages of this folder: the repository's own pages, and the API reference.

MkDocs is strict here, so each warning below fails `make docs`.
"""

import ast
import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
log = logging.getLogger("mkdocs.hooks")

# They are built as pages of the site, so that MkDocs checks their links and anchors too.
TOP_PAGES = {"README.md": "overview.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}

# `obsray/__init__.pyi` leaves these out, so that a type checker need not read them for every program.
LIBRARIES = ("air", "autoscaler", "data", "rllib", "serve", "train", "tune")

# Public modules that no `__init__.pyi` lists.
MORE_MODULES = {
    "obsray.autoscaler": "sdk",
    "obsray.events": "exporter",
    "obsray.util": "collective dask joblib metrics multiprocessing.pool placement_group queue scheduling_strategies "
    "state tracing",
    "obsray.air": "integrations.mlflow integrations.wandb",
    "obsray.train": "huggingface.transformers lightgbm lightning xgboost",
    "obsray.tune.search": "ax bayesopt bohb hyperopt nevergrad optuna",
    "obsray.rllib": "algorithms algorithms.ppo algorithms.dqn callbacks core core.rl_module "
    "core.rl_module.apis core.rl_module.torch",
}

_OUTSIDE = re.compile(r'<(?:script|link|img|iframe|source)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')


def _source(module):
    path = ROOT.joinpath(*module.split("."))
    return next(
        it for it in (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py")) if it.exists()
    )


def _contents(module):
    """A module's public names and public submodules. It is read and not imported, so no extra is needed."""
    source, names, submodules = _source(module), [], MORE_MODULES.get(module, "").split()
    for node in ast.parse(source.read_text()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="__all__")]):
                names = ast.literal_eval(node.value)
                break
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                names += _contents(node.module)[0]
            case ast.ImportFrom() if source.suffix == ".pyi":
                (submodules if node.module == module else names).extend(alias.name for alias in node.names)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.append(node.name)
    public = [name for name in dict.fromkeys(names) if name[0] != "_" and name not in submodules]
    public.sort(key=lambda name: name[0].isupper())  # Functions come before classes.
    return public, [f"{module}.{name}" for name in submodules]


def _sections(module, level):
    names, submodules = _contents(module)
    yield f"::: {module}\n    options:\n      heading_level: {level}\n      members: {names}\n"
    for submodule in submodules:
        if submodule not in _api_pages():
            yield from _sections(submodule, 2)


def _api_pages():
    """The core has a page, and so has each library and each package that `obsray/__init__.pyi` lists."""
    packages = [name for name in _contents("obsray")[1] if _source(name).stem == "__init__"]
    packages += [f"obsray.{name}" for name in LIBRARIES]
    return {name: f"api/{name}.md" for name in ["obsray", *packages]}


def on_config(config):
    config.nav.append({"Python API": [{name: page} for name, page in _api_pages().items()]})


def on_files(files, config):
    for name, page in TOP_PAGES.items():
        text = (ROOT / name).read_text().replace("](docs/", "](").replace("](README.md", "](overview.md")
        files.append(File.generated(config, page, content=text))
    for example in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    for module, page in _api_pages().items():
        files.append(File.generated(config, page, content="\n".join(_sections(module, 1))))


def on_page_markdown(markdown, **_):
    for name, page in TOP_PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}")
    return markdown.replace("](../examples/", "](examples/")


def on_post_page(output, page, **_):
    for url in _OUTSIDE.findall(output):
        log.warning("%s loads %s. The site must load nothing from outside.", page.file.src_uri, url)
