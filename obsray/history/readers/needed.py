"""Which files of a table a statement can need, so that the others are not fetched from another machine.

It only ever rules files out by a condition that every row of the answer must meet. DuckDB still applies them all.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from obsray.history.store.manifest import Segment
from obsray.history.store.selection import Selection, strings
from obsray.history.store.snapshot import Snapshot

Node = dict[str, Any]

_ABOVE = ("COMPARE_GREATERTHAN", "COMPARE_GREATERTHANOREQUALTO", "COMPARE_EQUAL")
_BELOW = ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_EQUAL")
_STEADY_FUNCTIONS = re.compile(r"[+-]|now|trunc|to_(second|minute|hour|day|week|month|year)s")
_FORMS = {
    "cursor": "it::bigint",
    "time": "epoch_us(it::timestamptz)",
    **dict.fromkeys(("name", "entity", "entity_id"), "case when typeof(it) = 'VARCHAR' then it::varchar end"),
}
_MOST_VALUES = 50
_CLOCK_SLACK = 60 * 10**9
"""`now()` is later by the time that the statement runs."""


def segments(
    connection: duckdb.DuckDBPyConnection, snapshot: Snapshot, table: str, statement: str, view: str | None
) -> list[Segment]:
    """`view` is the name of the one that is made from this table."""
    words = re.findall(r"\w+", statement.lower())
    selection = Selection()
    if f"stored_{table}" not in words:
        if table == "events" and table not in words:
            selection = Selection([name for name in snapshot.names if name.startswith("task.")])
        elif words.count(table) == 1 and view not in words:
            with contextlib.suppress(duckdb.Error):  # The statement itself will then say what is wrong.
                selection = _selection(connection, snapshot, table, statement)

    def is_in_index(segment: Segment) -> bool:
        if not (segment.index and selection.uses_index):
            return True
        return selection.narrowed(snapshot.files.read(segment.index)) is not None

    return [each for each in snapshot.segments(table) if selection.may_match(each) and is_in_index(each)]


def _selection(
    connection: duckdb.DuckDBPyConnection, snapshot: Snapshot, table: str, statement: str
) -> Selection:
    found: dict[str, Any] = {}
    for column, kind, expressions in _comparisons(_parsed(connection, statement), table):
        if column not in _FORMS or len(expressions) > _MOST_VALUES:
            continue
        values = [_value(connection, expression, _FORMS[column]) for expression in expressions]
        if None in values:
            continue
        if column == "cursor":
            found |= {"after": values[0] - 1} if kind in _ABOVE else {}
            found |= {"before": values[0] + 1} if kind in _BELOW else {}
        elif column == "time":
            found |= {"since": (values[0] - 1) * 1000} if kind in _ABOVE else {}
            found |= {"until": values[0] * 1000 + _CLOCK_SLACK} if kind in _BELOW else {}
        elif table == "events" and kind in ("COMPARE_EQUAL", "COMPARE_IN"):
            if column == "entity_id":
                found["ids"] = strings(values)
            elif column == "name":
                found["names"] = values
            else:
                found.setdefault("names", [name for name in snapshot.names if name.split(".")[0] in values])
    return Selection(**found)


def _comparisons(tree: Node, table: str) -> Iterator[tuple[str, str, list[Node]]]:
    """Those with a column on the left, among the conditions of a SELECT that reads this table alone."""
    for node in _nodes(tree):
        source = node.get("from_table") or {}
        is_plain = source.get("type") == "BASE_TABLE" and not source.get("column_name_alias")
        if is_plain and source["table_name"].lower() == table and (where := node.get("where_clause")):
            for test in where["children"] if where["type"] == "CONJUNCTION_AND" else [where]:
                if test["class"] == "COMPARISON":
                    compared = [(test["left"], test["type"], [test["right"]])]
                elif test["type"] == "COMPARE_IN":
                    compared = [(test["children"][0], test["type"], test["children"][1:])]
                elif test["class"] == "BETWEEN":
                    compared = [
                        (test["input"], _ABOVE[1], [test["lower"]]),
                        (test["input"], _BELOW[1], [test["upper"]]),
                    ]
                else:
                    continue
                for left, kind, values in compared:
                    if left["class"] == "COLUMN_REF" and len(left["column_names"]) == 1:
                        yield left["column_names"][0].lower(), kind, values


def _value(connection: duckdb.DuckDBPyConnection, expression: Node, form: str) -> Any:
    """`None` unless it is made of constants and the present time."""
    for node in _nodes(expression):
        is_steady = node.get("class") == "FUNCTION" and _STEADY_FUNCTIONS.fullmatch(node["function_name"])
        if node.get("class") not in (None, "CONSTANT", "CAST", "TYPE") and not is_steady:
            return None
    query = _parsed(connection, "select 1")
    query["statements"][0]["node"]["select_list"] = [expression]
    ((text,),) = connection.execute("select json_deserialize_sql(?::json)", [json.dumps(query)]).fetchall()
    return connection.execute(f"select {form} from ({text}) as given(it)").fetchall()[0][0]


def _parsed(connection: duckdb.DuckDBPyConnection, statement: str) -> Node:
    ((text,),) = connection.execute("select json_serialize_sql(?::varchar)", [statement]).fetchall()
    tree: Node = json.loads(text)
    return tree


def _nodes(tree: object) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)
