"""The submitting side: local folders and files become packages in the cluster, named by their content."""

from collections.abc import Callable
from typing import BinaryIO

from obsray.runtime.environments import spec
from obsray.runtime.environments.store import PackageStore
from obsray.wire.gcs_kv import GcsKeyValue


def upload(env: spec.Env, kv: GcsKeyValue) -> spec.Env:
    """`env` with URIs in place of local paths."""
    store = PackageStore(kv)
    return upload_with(env, store.has, store.put)


def upload_with(env: spec.Env, has: Callable[[str], bool], put: Callable[[str, BinaryIO], None]) -> spec.Env:
    def uri(field: str, location: str) -> str:
        if spec.is_uri(location):
            return location
        from obsray.runtime.environments.sources import Source

        source = Source(field, location, env.get("excludes", ()))
        if not has(source.name):
            with source.open() as archive:
                put(source.name, archive)
        return f"gcs://{source.name}"

    uploaded = {field: value for field, value in env.items() if field != "excludes"}
    if "working_dir" in env:
        uploaded["working_dir"] = uri("working_dir", env["working_dir"])
    if "py_modules" in env:
        uploaded["py_modules"] = [uri("py_modules", location) for location in env["py_modules"]]
    return uploaded
