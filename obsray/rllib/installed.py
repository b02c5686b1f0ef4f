"""Imported before torch and gymnasium are, to say how to install them."""

import importlib.util

for _module in ("gymnasium", "torch"):
    if importlib.util.find_spec(_module) is None:
        raise ModuleNotFoundError(
            f"obsray.rllib needs {_module}, which is not installed. Run: pip install 'obsray[rllib]'",
            name=_module,
        )
