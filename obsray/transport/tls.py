"""Mutual TLS between nodes, from three settings."""

import functools
import os
from typing import TYPE_CHECKING

from obsray.common import settings

if TYPE_CHECKING:
    import ssl


def files() -> tuple[str, str, str] | None:
    """The authority, certificate and key, or `None` if TLS is off."""
    wanted = (settings.TLS_CA, settings.TLS_CERT, settings.TLS_KEY)
    ca, cert, key = (setting.get() for setting in wanted)
    if not (ca or cert or key):
        return None
    for setting in wanted:
        if not setting.get():
            raise settings.SettingError(f"TLS needs {setting.variable} too")
        if not os.path.isfile(setting.get()):
            raise settings.SettingError(f"{setting.variable}: {setting.get()} is not a file")
    return ca, cert, key


@functools.cache
def context(chosen: tuple[str, str, str], server: bool) -> "ssl.SSLContext":
    import ssl

    ca, cert, key = chosen
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(ca)
    made.load_cert_chain(cert, key)
    return made
