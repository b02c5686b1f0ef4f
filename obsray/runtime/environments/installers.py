"""Making an interpreter with extra packages, by pip, uv or conda."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from obsray.runtime.environments import layers
from obsray.runtime.environments.build import Build, SetupFailed

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def python_of(prefix: Path) -> str:
    return str(prefix / "bin" / "python")


class Installer:
    """Runs the installers for one build, on that build's thread."""

    def __init__(self, build: Build, variables: Mapping[str, str], cwd: Path | None) -> None:
        self._build = build
        self._cwd = cwd
        self._variables = {**variables, "NO_COLOR": "1"}
        if cwd is not None:
            self._variables["RAY_RUNTIME_ENV_CREATE_WORKING_DIR"] = str(cwd)

    def pip(self, config: Mapping[str, Any], prefix: Path) -> None:
        self._build.step(f"installing with pip: {', '.join(config['packages'])}")
        layers.create_venv(prefix)
        pip = self._pip(prefix)
        if version := config.get("pip_version"):
            self._run(*pip, "install", f"pip{version}")
        self._run(
            *pip,
            "install",
            *config.get("pip_install_options", ()),
            *self._listed(prefix, config["packages"], config),
        )
        if config.get("pip_check"):
            self._run(*pip, "check")

    def uv(self, config: Mapping[str, Any], prefix: Path) -> None:
        self._build.step(f"installing with uv: {', '.join(config['packages'])}")
        layers.create_venv(prefix)
        uv = self._find("uv")
        if uv is None or config.get("uv_version"):
            self._run(
                *self._pip(prefix), "install", "--ignore-installed", f"uv{config.get('uv_version', '')}"
            )
            uv = str(prefix / "bin" / "uv")
        target = ["--python", python_of(prefix)]
        options = config.get("uv_pip_install_options", ())
        self._run(uv, "pip", "install", *target, *options, *self._listed(prefix, config["packages"], config))
        if config.get("uv_check"):
            self._run(uv, "pip", "check", *target)

    def conda(self, config: Mapping[str, Any], prefix: Path) -> None:
        dependencies = config.get("dependencies", ())
        packages = [item for item in dependencies if isinstance(item, str)]
        from_pip = [line for item in dependencies if isinstance(item, dict) for line in item.get("pip", ())]
        tool = self._conda()
        self._build.step(f"installing with {Path(tool).name}: {', '.join([*packages, *from_pip])}")
        channels = config.get("channels", ())
        options = [f"--channel={channel}" for channel in channels if channel != "nodefaults"]
        if "nodefaults" in channels:
            options.append("--override-channels")
        self._run(tool, "create", "--yes", f"--prefix={prefix}", *options, *packages, f"python={_PYTHON}")
        layers.make_virtual(prefix)
        self._run(python_of(prefix), "-c", layers.IS_VIRTUAL)
        layers.inherit(prefix)
        if from_pip:
            sections = [item for item in dependencies if isinstance(item, dict)]
            constraints = [line for section in sections for line in section.get("constraints", ())]
            listed = self._listed(prefix, from_pip, sections[0] | {"constraints": constraints})
            self._run(*self._pip(prefix), "install", *listed)

    def existing_conda(self, name: str) -> Path:
        """An environment that the node already has. It is not changed, so it must have obsray itself."""
        prefix = Path(name)
        if not prefix.is_absolute():
            output = self._run(self._conda(), "env", "list", "--json")
            known = [
                Path(path) for path in json.JSONDecoder().raw_decode(output[output.find("{") :])[0]["envs"]
            ]
            named = known[:1] if name == "base" else [path for path in known if path.name == name]
            if not named:
                names = ", ".join(path.name for path in known) or "none"
                raise SetupFailed(f"This node has no conda environment {name!r}. It has: {names}.")
            prefix = named[0]
        self._build.doing = f"checking that the conda environment {name} has obsray and Python {_PYTHON}"
        check = (
            f"import sys, obsray; assert sys.version_info[:2] == {tuple(sys.version_info[:2])}, sys.version"
        )
        self._run(python_of(prefix), "-c", check)
        return prefix

    def _listed(self, prefix: Path, requirements: Sequence[str], config: Mapping[str, Any]) -> list[str]:
        """Through files, where options such as `--index-url` and `${VARIABLES}` are understood."""
        if self._cwd is None and os.path.isdir(folder := config.get("folder", "")):
            self._cwd = Path(folder)
            self._variables["RAY_RUNTIME_ENV_CREATE_WORKING_DIR"] = folder
        arguments = []
        for option, name, lines in (
            ("-r", "requirements.txt", requirements),
            ("-c", "constraints.txt", config.get("constraints")),
        ):
            if lines:
                # With the mark, pip reads UTF-8 whatever the node's locale.
                (prefix / name).write_text("".join(f"{line}\n" for line in lines), "utf-8-sig")
                arguments += [option, str(prefix / name)]
        return arguments

    def _pip(self, prefix: Path) -> list[str]:
        if importlib.util.find_spec("pip") is None:
            self._run(python_of(prefix), "-m", "ensurepip", "--default-pip")
        return [python_of(prefix), "-P", "-m", "pip", "--disable-pip-version-check", "--no-input"]

    def _conda(self) -> str:
        chosen = (self._variables.get(name) for name in ("CONDA_EXE", "MAMBA_EXE"))
        for name in (*filter(None, chosen), "mamba", "micromamba", "conda"):
            if found := self._find(name):
                return found
        raise SetupFailed("runtime_env['conda'] needs conda, mamba or micromamba on the PATH of this node.")

    def _find(self, program: str) -> str | None:
        folders = [self._variables.get("PATH", os.defpath), os.path.dirname(sys.executable)]
        return shutil.which(program, path=os.pathsep.join(folders))

    def _run(self, *command: str) -> str:
        return self._build.run(command, self._variables, self._cwd)


def inputs(config: Any, env_vars: Mapping[str, str], working_dir: Path | None) -> list[Any]:
    """All that decides what gets installed, so that editing a script does not install everything again."""
    text = json.dumps(config)
    prefixes = ("PIP_", "UV_", "CONDA_", "MAMBA_")
    variables = {name: value for name, value in env_vars.items() if name.startswith(prefixes) or name in text}
    names_files = re.search(
        r'WORKING_DIR|["\s=]\.\.?[/"\[]|"[\w-]+/|\.(txt|whl|gz|zip)"|"(-f|--find-links)', text
    )
    return [config, variables, str(working_dir) if names_files else None]
