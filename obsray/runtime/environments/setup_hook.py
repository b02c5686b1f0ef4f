"""`worker_process_setup_hook`: a function that each new worker calls before its first task."""

import base64
import os
import pickle
import pkgutil

from obsray.runtime.environments import spec

VARIABLE = "OBSRAY_WORKER_SETUP_HOOK"


def run() -> None:
    """Call this worker's hook, if its environment has one. Whatever it raises is the caller's to report."""
    hook = os.environ.pop(VARIABLE, None)
    if hook is None:
        return
    if hook.startswith(spec.PICKLED_HOOK):
        pickle.loads(base64.b64decode(hook.removeprefix(spec.PICKLED_HOOK)))()
    else:
        pkgutil.resolve_name(hook)()
