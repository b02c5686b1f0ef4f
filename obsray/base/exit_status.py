"""Whether the program is ending by `sys.exit`. Python shows that to no hook and no `atexit` function.

So `sys.exit` is wrapped, as obsray is imported: `sys.exit(main())` looks it up before `main` calls `init`.
"""

import builtins
import opcode
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_last: tuple[object, FrameType] | None = None
"""The latest status that the main thread has asked for, and the frame of its script."""


def watch() -> None:
    sys.exit = _noting(sys.exit)
    if not (hasattr(sys, "ps1") or sys.flags.interactive):  # At a prompt, their `repr` is their help.
        for name in {"exit", "quit"} & vars(builtins).keys():
            setattr(builtins, name, _noting(getattr(builtins, name)))


def fatal() -> SystemExit | None:
    """Once the script has ended: the `sys.exit` that ended it. One that it has caught does not count."""
    if _last is None:
        return None
    status, script = _last
    operation, argument = script.f_code.co_code[script.f_lasti :][:2]
    name = opcode.opname[operation]
    went_on = name.startswith("RETURN") or (name == "RAISE_VARARGS" and argument)
    return None if went_on else SystemExit(status)


def code_of(request: SystemExit) -> int:
    """As the process's parent sees it."""
    return request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None)


def _noting(original: Callable[..., Any]) -> Any:
    def exit(*args: Any, **kwargs: Any) -> Any:
        global _last
        try:
            return original(*args, **kwargs)
        except SystemExit as request:
            if (script := _script(sys._getframe())) is not None:
                _last = request.code, script
            raise

    exit.__module__, exit.__qualname__, exit.__doc__ = (
        "sys",
        "exit",
        original.__doc__,
    )  # It pickles as before.
    return exit


def _script(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            found = frame
        frame = frame.f_back
    return found
