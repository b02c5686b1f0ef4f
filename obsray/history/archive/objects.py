"""An archive's files, by their names within it. Any thread may use it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from obsray.base import layout
from obsray.history.archive.location import Location
from obsray.history.model import HistoryError
from obsray.history.store.files import Bytes

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_SILENCE, _LONGEST_CALL = timedelta(seconds=10), timedelta(minutes=10)
_UPLOAD_SILENCE = timedelta(minutes=2)
"""The store says nothing until it has the whole file."""
_SLOW_BYTES_A_SECOND = 1 << 20
_LONGEST_MESSAGE = 400


class ArchiveAway(HistoryError):
    """The archive did not answer, or refused."""


class Objects:
    """Each call raises `ArchiveAway` if it fails, and `FileNotFoundError` if its file is not there."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._calls: dict[int, float] = {}

    def silence(self) -> float:
        """The seconds for which the oldest call in progress has waited, less the time that its bytes may take."""
        now = time.monotonic()
        return now - min(list(self._calls.values()), default=now)

    def get(self, name: str) -> bytes:
        with self._calling(name) as store:
            return bytes(store.get(name).bytes())

    def put(self, name: str, data: Bytes) -> None:
        with self._calling(sent=len(data)) as store:
            store.put(name, bytes(data), use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        """The conditional write. False, and nothing changes, if the file exists."""
        from obstore.exceptions import AlreadyExistsError

        with self._calling(sent=len(data)) as store:
            try:
                store.put(name, data, mode="create", use_multipart=False)
            except AlreadyExistsError:
                return False
        return True

    def delete(self, names: Collection[str]) -> None:
        with self._calling() as store:
            # An object store takes many names in one request. A folder stops at the first that has gone.
            for batch in [[name] for name in names] if self.location.is_folder else [list(names)]:
                with contextlib.suppress(FileNotFoundError):
                    if batch:
                        store.delete(batch)

    def names(self, folder: str) -> list[str]:
        """Of all the files below a folder, sorted."""
        with contextlib.suppress(FileNotFoundError), self._calling(folder) as store:
            return sorted(each["path"] for each in store.list(folder).collect())
        return []

    def folders(self) -> list[str]:
        """An archive that is not there may only be unmounted, so it is away and not empty."""
        with self._calling() as store:
            return list(store.list_with_delimiter()["common_prefixes"])

    @contextlib.contextmanager
    def _calling(self, wanted: str | None = None, sent: int | None = None) -> Iterator["ObjectStore"]:
        from obstore.exceptions import BaseError

        location = self.location
        self._calls[threading.get_ident()] = time.monotonic() + (sent or 0) / _SLOW_BYTES_A_SECOND
        try:
            if location.is_folder and sent is None:
                os.stat(location.root + os.sep)
            elif location.is_folder:
                layout.make_private(Path(location.root))
            yield self._for_reading if sent is None else self._for_writing
        except (BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and wanted is not None:
                raise FileNotFoundError(2, "no such file", f"{location.root}/{wanted}") from None
            text = " ".join(location.scrub(str(error).partition("\n\nDebug source")[0]).split())
            raise ArchiveAway(f"the archive {location} failed: {text[:_LONGEST_MESSAGE]}") from None
        finally:
            del self._calls[threading.get_ident()]

    @functools.cached_property
    def _for_reading(self) -> "ObjectStore":
        return self._connect(_SILENCE)

    @functools.cached_property
    def _for_writing(self) -> "ObjectStore":
        return self._connect(_UPLOAD_SILENCE)

    def _connect(self, silence: timedelta) -> "ObjectStore":
        from obstore.store import LocalStore, S3Store, from_url

        location, config = self.location, dict[str, Any]()
        if location.is_folder:
            return LocalStore(location.root, automatic_cleanup=True)
        if location.login:
            config["access_key_id"], config["secret_access_key"] = location.login
        if region := location.options.get("region"):
            config["region"] = region
        if endpoint := location.options.get("endpoint_override"):
            scheme = location.options.get("scheme", "https")
            # Of the two settings for it, this one wins, also over the environment's.
            config["aws_endpoint_url_s3"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
        # Plain HTTP is used only for an endpoint that the user has given as such.
        config["client_options"] = {
            "allow_http": True, "connect_timeout": _SILENCE, "read_timeout": silence, "timeout": _LONGEST_CALL,
        }  # fmt: skip
        config["retry_config"] = {"max_retries": 2, "retry_timeout": _SILENCE}
        if not location.root.startswith("s3://"):
            return from_url(location.root, **config)
        bucket, _, prefix = location.root.removeprefix("s3://").partition("/")
        return S3Store(bucket, prefix=unquote(prefix) or None, **config)  # `from_url` refuses that endpoint.
