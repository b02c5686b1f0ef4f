"""For processes that are wholly ours, and run no user code."""

import os
import sys


def load_arrow_alone() -> None:
    """Arrow imports numpy and pandas where they are installed: half a second and 80 MB, for nothing here."""
    if "pyarrow" not in sys.modules and "numpy" not in sys.modules:
        sys.modules.update(dict.fromkeys(("numpy", "pandas")))  # type: ignore[arg-type]
        # Arrow's own allocator holds on to what a large batch once needed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
