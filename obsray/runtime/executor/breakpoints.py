"""When a worker stops for a debugger. pdb is slow to import, so it is loaded only then."""

import os
import sys
import traceback
from types import TracebackType
from typing import TYPE_CHECKING

from obsray.base import current
from obsray.base.settings import SettingError
from obsray.telemetry.catalogue.incidents import POST_MORTEM
from obsray.telemetry.profiling import frames

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session


def hook(*args: object, **kwargs: object) -> None:
    """`sys.breakpointhook` of a worker. As in any program, `PYTHONBREAKPOINT` turns it off or chooses another."""
    if os.environ.get("PYTHONBREAKPOINT") or current.session is None:
        sys.__breakpointhook__(*args, **kwargs)
        return
    from obsray.runtime.executor import debugger

    debugger.stop_at(current.session, sys._getframe(1))


def after_error(session: "Session", raised_in: TracebackType | None, summary: str) -> None:
    """Hold a post-mortem if the user has asked for them, and the error passed through the user's code."""
    try:
        if raised_in is None or not (POST_MORTEM.get() or os.environ.get("RAY_DEBUG_POST_MORTEM") == "1"):
            return
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(raised_in))
        if any(frames.origin_of(file)[1] != frames.OWN for file in files):
            from obsray.runtime.executor import debugger

            debugger.post_mortem(session, raised_in, summary)
    except (SettingError, OSError) as error:
        print(f"obsray: there is no post-mortem: {error}", file=sys.stderr)
