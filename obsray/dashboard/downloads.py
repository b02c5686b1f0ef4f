"""The files that pages offer."""

from collections.abc import Callable

from starlette.responses import Response

from obsray.dashboard import queries
from obsray.dashboard.pages import profiles, sql
from obsray.explain.pages.page import View
from obsray.explain.profiles import formats


def _file(content: bytes, name: str, kind: str) -> Response:
    return Response(
        content, media_type=kind, headers={"content-disposition": f'attachment; filename="{name}"'}
    )


def _csv(view: View) -> Response:
    return _file(
        queries.run(sql.folder_of(view), view.query.get("query", ""), "csv"), "obsray.csv", "text/csv"
    )


def _pprof(view: View) -> Response:
    name = "profile.pprof"
    return _file(formats.writer_for(name)(profiles.profile_of(view)), name, "application/octet-stream")


BY_PATH: dict[str, Callable[[View], Response]] = {"/sql.csv": _csv, "/profile.pprof": _pprof}
