"""Ray's name for `breakpoint()`."""

import sys

from obsray.base import current


def set_trace() -> None:
    """Stop for a debugger: in a task, for `obsray debug`; in a driver, for pdb on its terminal."""
    session = current.session
    if session is not None and session.executor is not None:
        from obsray.runtime.executor import debugger

        debugger.stop_at(session, sys._getframe(1))
    else:
        import pdb

        pdb.Pdb().set_trace(sys._getframe(1))
