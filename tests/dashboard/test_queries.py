"""The limits of the SQL page."""

import psutil
import pytest

from obsray.dashboard import queries
from obsray.history.model import QueryError
from tests.aggregator.histories import Paper


@pytest.fixture(scope="module")
def folder(module_home):
    return Paper(module_home).shut_down().folder


@pytest.mark.parametrize(
    ("statement", "limits", "said"),
    [
        ("create table mine as select 1", {}, "read-only"),
        ("from read_text('{folder}/cluster.json')", {}, "no file, address or extension"),
        (
            "select count(*) from range(1e15::bigint) where hash(range) = 9",
            {"TIMEOUT": "1s"},
            "stopped after 1",
        ),
        ("select len(repeat('x', 1e9::int + range)) from range(2)", {"MEMORY": "300MiB"}, "(?i)memory"),
        ("select repeat('x', 10000) from range(1000)", {}, "larger than 8"),
    ],
)
def test_a_query_is_refused_or_stopped_and_leaves_no_process(folder, monkeypatch, statement, limits, said):
    for name, value in limits.items():
        monkeypatch.setenv(f"OBSRAY_DASHBOARD_SQL_{name}", value)
    before = psutil.Process().children()
    with pytest.raises(QueryError, match=said):
        queries.rows(folder, statement.format(folder=folder.history))
    assert psutil.Process().children() == before


def test_a_long_answer_is_cut_and_odd_values_survive(folder):
    found = queries.rows(
        folder, "select 'nan'::double as a, [1, 2] as a, date '2024-02-29', null from range(2000)"
    )
    assert (found.names[:2], found.rows[0]) == (["a", "a_1"], ["nan", "[1,2]", "2024-02-29", None])
    assert (len(found.rows), found.is_cut) == (queries.MOST_ROWS, True)
