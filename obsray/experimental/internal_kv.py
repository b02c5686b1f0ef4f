"""Small values in the GCS. They last as long as the cluster, through restarts of the GCS."""

from obsray.api.lifecycle import ensure_session, is_initialized
from obsray.wire.gcs_kv import GcsKeyValue

Text = str | bytes

_internal_kv_initialized = is_initialized


def _bytes(text: Text) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _table(namespace: Text | None) -> GcsKeyValue:
    return GcsKeyValue(ensure_session().call_gcs, _bytes(namespace or "").decode())


def _internal_kv_put(
    key: Text, value: Text, overwrite: bool = True, *, namespace: Text | None = None
) -> bool:
    """Returns whether the key was there already."""
    return _table(namespace).put(_bytes(key), _bytes(value), overwrite)


def _internal_kv_get(key: Text, *, namespace: Text | None = None) -> bytes | None:
    return _table(namespace).get(_bytes(key))


def _internal_kv_exists(key: Text, *, namespace: Text | None = None) -> bool:
    return _table(namespace).exists(_bytes(key))


def _internal_kv_del(key: Text, *, del_by_prefix: bool = False, namespace: Text | None = None) -> int:
    return _table(namespace).delete(_bytes(key), del_by_prefix)


def _internal_kv_list(prefix: Text, *, namespace: Text | None = None) -> list[bytes]:
    return _table(namespace).keys(_bytes(prefix))
