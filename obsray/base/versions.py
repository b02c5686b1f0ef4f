"""Processes of one cluster exchange pickled code, so they must run the same obsray and the same Python."""

import sys

from obsray.base.version import __version__

OBSRAY = __version__
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def mismatch(obsray_version: str, python_version: str) -> str | None:
    if (obsray_version, python_version) == (OBSRAY, PYTHON):
        return None
    return (
        f"the cluster runs obsray {OBSRAY} on Python {PYTHON}, and this process runs obsray "
        f"{obsray_version} on Python {python_version}; install the same versions on both"
    )
