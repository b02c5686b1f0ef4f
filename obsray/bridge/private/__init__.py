"""`ray._private`: the private names of Ray's that libraries really use, and no others.

Each says which library needs it. They exist only under `obsray run`.
"""

from obsray.bridge.private import ray_constants, ray_option_utils, services, state, worker

__all__ = ["ray_constants", "ray_option_utils", "services", "state", "worker"]
