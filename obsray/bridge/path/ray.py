"""`obsray run` puts this folder first on the path, so that `import ray` gives obsray in every process."""

import sys as _sys

from obsray.bridge import as_ray as _as_ray

_as_ray.fill(_sys.modules[__name__])
