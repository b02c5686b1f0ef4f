"""The page that runs a user's SQL on the history."""

from obsray.dashboard import queries
from obsray.explain.pages.blocks import Block, Editor, Href, Paged, Ref, Table, Text
from obsray.explain.pages.page import Page, View, url
from obsray.history.clusters import Kept
from obsray.history.model import HistoryError, QueryError

_LONGEST_CELL = 5000
_LINKED = {
    "entity_id": None,
    **{f"{entity}_id": entity for entity in ("task", "actor", "job", "node", "worker")},
}
_EXAMPLES = {
    "Slowest labels": "select label, count(*) as attempts, median(run_seconds) as median_seconds,\n"
    "  sum(cpu_seconds) as cpu_seconds\nfrom tasks group by label order by median_seconds desc",
    "Failures": "select label, reason, message, count(*) as times\nfrom events where severity = 'error'\n"
    "group by all order by times desc",
    "Busiest lines": "select function, file, line, sum(seconds) as seconds\n"
    "from profiles group by all order by seconds desc",
    "Tables and columns": "select table_name, string_agg(column_name, ', ' order by ordinal_position) as columns\n"
    "from information_schema.columns where table_name not like 'stored_%'\ngroup by all order by table_name",
}


def folder_of(view: View) -> Kept:
    if view.history.folder is not None:
        return view.history.folder
    if view.site is None:
        raise HistoryError("this history has no folder.")
    return view.site.folder


def _cell(column: str, value: object) -> object:
    if isinstance(value, str) and value and column in _LINKED:
        return Ref(_LINKED[column], value)
    if isinstance(value, float):
        return repr(value)  # Elsewhere a figure is rounded.
    return f"{value[:_LONGEST_CELL]}…" if isinstance(value, str) and len(value) > _LONGEST_CELL else value


def sql(view: View) -> list[Block]:
    examples = [Href(name, url("/sql", query=query)) for name, query in _EXAMPLES.items()]
    editor = Editor(
        "query", "One SELECT on tasks, events, logs, actors, nodes, jobs, usage or profiles", "Run", examples
    )
    if not (statement := view.query.get("query", "").strip()):
        return [
            editor,
            Text("", "This is the SQL of `obsray sql`, in DuckDB's dialect. It can only read this history."),
        ]
    try:
        found = queries.rows(folder_of(view), statement)
    except QueryError as error:
        return [editor, Text("The query failed", str(error))]
    rows = [[_cell(name, value) for name, value in zip(found.names, row, strict=True)] for row in found.rows]
    table = Table(
        "",
        found.names,
        rows,
        "No rows.",
        [Href("Download CSV", url("/sql.csv", query=statement))],
        page_size=queries.MOST_ROWS,
    )
    if found.is_cut:
        table.paged = Paged(None, sortable=())
        table.note = (
            f"These are the first {queries.MOST_ROWS:,} rows. Sort them with ORDER BY. The CSV file has all."
        )
    return [editor, table]


PAGES = [Page("/sql", "SQL", sql, place=30, refreshes=False)]
