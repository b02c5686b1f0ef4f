"""Whether an exception is passing through the program, as when `shutdown` is called in a `finally` block."""

import ast
import linecache
import sys

from obsray.telemetry.profiling import frames


def passing_exception() -> BaseException | None:
    """Not one that an `except` block has caught for good. Only the source tells that from `finally`."""
    error = sys.exception()
    if (
        error is None
        or error.__traceback__ is None
        or not isinstance(error, Exception | KeyboardInterrupt | SystemExit)
    ):
        return None
    frame = error.__traceback__.tb_frame
    if frames.origin_of(frame.f_code.co_filename)[1] != frames.USER:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # The file has changed, or is not Python's.
        return None
    caught = any(
        isinstance(node, ast.ExceptHandler)
        and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        and not isinstance(node.body[-1], ast.Raise)
        for node in ast.walk(tree)
    )
    return error if tree.body and not caught else None
