"""The `obsray` command. Each subcommand is a module of `obsray.cli.commands`, imported only if it is run."""

import difflib
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from obsray.base import arrow_imports
from obsray.base.settings import SettingError
from obsray.base.version import __version__
from obsray.cli import commands
from obsray.cli.errors import Failure, Misuse
from obsray.cli.output import note
from obsray.history.model import HistoryError, QueryError

_SUMMARY = "Run distributed Python programs, and see what they did and why."
_READERS = frozenset(
    {
        "audit",
        "cancel",
        "dashboard",
        "debug",
        "diff",
        "events",
        "list",
        "logs",
        "memory",
        "profile",
        "report",
        "sql",
        "timeline",
        "top",
        "usage",
        "why",
    }
)


def _modules() -> dict[str, str]:
    names = (module.name for module in pkgutil.iter_modules(commands.__path__) if module.name[0] != "_")
    return {name.rstrip("_").replace("_", "-"): name for name in sorted(names)}


def _build(modules: dict[str, str]) -> typer.Typer:
    app = typer.Typer(
        help=_SUMMARY, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )  # fmt: skip

    @app.callback()
    def root(version: bool = typer.Option(False, "--version", help="Show the version and exit.")) -> None:
        """Typer makes a group of one command only if it has a callback."""

    for name, module_name in modules.items():
        module = importlib.import_module(f"{commands.__name__}.{module_name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def _dispatch(arguments: list[str]) -> int:
    modules, name = _modules(), arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"obsray {__version__}")
        return 0
    if name in modules:
        modules = {name: modules[name]}
    elif not name.startswith("-"):
        close = difflib.get_close_matches(name, modules, 1)
        remedy = f"Did you mean `obsray {close[0]}`?" if close else "`obsray --help` lists them."
        raise Misuse(f"there is no command {name!r}. {remedy}")
    status = _build(modules)(arguments or [name], prog_name="obsray", standalone_mode=False)
    sys.stdout.flush()
    return status if type(status) is int else 0


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 wrong usage."""
    try:
        return _dispatch(list(arguments))
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except (BrokenPipeError, SystemExit) as error:
        # A reader such as `head` has seen enough. Typer would call that a failure.
        if not any(isinstance(cause, BrokenPipeError) for cause in (error, error.__context__)):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except typer.TyperException as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message())
            return error.exit_code
        path = getattr(getattr(error, "ctx", None), "command_path", "obsray")
        return _complain(f"{error.format_message().rstrip('.')}. See `{path} --help`.", error.exit_code)
    except Failure as error:
        return _complain(str(error), error.status)
    except (HistoryError, SettingError, OSError) as error:
        return _complain(str(error), 2 if isinstance(error, QueryError) else 1)


def _complain(text: str, status: int) -> int:
    note(f"obsray: {' '.join(text.split())}")
    return status


def main() -> NoReturn:
    if _READERS.intersection(sys.argv[1:2]):
        arrow_imports.load_arrow_alone()
    sys.exit(run(sys.argv[1:]))
