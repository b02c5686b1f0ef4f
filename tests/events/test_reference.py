import re
import runpy

from obsray.history.store.schema import SCHEMAS
from obsray.telemetry.catalogue import history
from obsray.telemetry.records import EventRecord
from obsray.wire.protos import events_pb2
from tests.support.programs import ROOT


def test_reference_page_matches_the_catalogue():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    assert generator["TARGET"].read_text() == generator["render"](), "run: python docs/generate_reference.py"


def test_history_page_names_every_column_and_limit():
    page = (ROOT / "docs/history.md").read_text()
    rows = {
        row.split("|")[1].strip(" `"): row
        for row in page.partition("### Columns")[2].splitlines()
        if "|" in row
    }
    for table, schema in SCHEMAS.items():
        assert set(re.findall(r"`(\w+)`", rows["All"] + rows[table].split("|")[2])) == set(schema.names)
    for setting in (value for value in vars(history).values() if isinstance(value, history.Setting)):
        assert f"| `{setting.variable}` | {setting.default} |" in page


def test_event_schema_in_protos_is_the_one_that_is_written():
    fields = sorted(events_pb2.Event.DESCRIPTOR.fields, key=lambda field: field.number)
    assert [(field.number, field.name) for field in fields] == list(
        enumerate(EventRecord.__struct_fields__, 1)
    )
