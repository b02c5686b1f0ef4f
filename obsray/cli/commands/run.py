import enum
import os
import shutil
import sys
from typing import Annotated

import typer

from obsray.bridge import running
from obsray.cli.errors import Failure, Misuse
from obsray.runtime.node.launch import NodeStartError

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


class Engine(enum.StrEnum):
    obsray = "obsray"
    ray = "ray"


def command(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A script or, with -m, a module; and its arguments."),
    ],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    engine: Annotated[Engine, typer.Option(help="What runs the program.")] = Engine.obsray,
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The interpreter, if the engine is in another environment."),
    ] = None,
) -> None:
    """Run a Ray program unchanged on obsray; or, with --engine ray, an obsray program on Ray, recorded."""

    if not module and not os.path.exists(program[0]):
        raise Misuse(f"there is no file {program[0]!r}. For a module, use `obsray run -m MODULE`.")
    interpreter = shutil.which(python) if python else sys.executable
    if interpreter is None:
        raise Misuse(f"--python {python} is not a program.")
    arguments = ["-m", *program] if module else program
    if engine is Engine.obsray:
        running.on_obsray(interpreter, arguments)
    if not running.has_ray(interpreter):
        raise Failure(
            f"{interpreter} lacks ray[default]. Install obsray[ray], or name one that has it with --python."
        )
    try:
        raise typer.Exit(running.on_ray(interpreter, arguments))
    except NodeStartError as error:
        raise Failure(str(error)) from None
