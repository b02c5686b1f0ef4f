"""The places that messages go to, through Apprise. A head runs this module as a program to check its URLs.

Any part of a URL may be a secret, and Apprise quotes parts in its log. So a target is named only by its scheme and its
place in the list, and of a failure only the HTTP status is passed on.
"""

import logging
import re
import sys

import apprise

from obsray.base.settings import SettingError
from obsray.explain.notifications.outbox import Message
from obsray.telemetry.catalogue.incidents import NOTIFY

_TYPES = {
    "error": apprise.NotifyType.FAILURE,
    "warning": apprise.NotifyType.WARNING,
    "info": apprise.NotifyType.SUCCESS,
}
_MENTION = re.compile(r"@(?=everyone|here|channel|room|all\b)|<(?=[@!#])")


class Target:
    """One URL. One thread at a time may send to it."""

    def __init__(self, url: str, number: int) -> None:
        scheme = re.match(r"([a-z0-9]{1,20})://", url, re.IGNORECASE)
        self.name = f"URL {number}" + (f" ({scheme[1]})" if scheme else "")
        asset = apprise.AppriseAsset(app_id="obsray", app_desc="obsray", async_mode=False)
        self._apprise = apprise.Apprise(asset=asset)
        service = apprise.Apprise.instantiate(url, asset=asset)
        if service is None or not self._apprise.add(service):
            raise SettingError(
                f"{NOTIFY.variable}: Apprise does not accept {self.name}. Its scheme is unknown, a part of it is "
                "missing or wrong, or its service needs a package that is not installed. Separate URLs with spaces."
            )

    def send(self, message: Message) -> str | None:
        """Returns why the message was not delivered, or `None` if it was."""
        title, body = (_MENTION.sub("\\g<0>\u2060", text) for text in (message.title, message.body))
        result = self._apprise.notify(
            body, title, _TYPES[message.severity], apprise.NotifyFormat.TEXT, log_level=logging.WARNING
        )
        if result:
            return None
        status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
        return (
            f"it answered with status {status[1]}" if status else "it did not answer, or refused the message"
        )


def configured() -> list[Target]:
    logging.getLogger("apprise").propagate = False
    return [Target(url, number) for number, url in enumerate(dict.fromkeys(NOTIFY.get()), 1)]


if __name__ == "__main__":
    try:
        configured()
    except SettingError as wrong:
        sys.exit(str(wrong))
