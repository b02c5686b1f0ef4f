import csv
import datetime
import gzip
import io

import pyarrow as pa
import pyarrow.csv as pacsv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsray import data
from obsray.data.exceptions import ReadError
from tests.data.reading import rows_of, table_of

CLEAN = 'name,age,score,joined\nZoë,31,1234.5,2024-01-02\n"Lee, B",7,2.25,2023-12-01\nAnn,40,3,2022-05-06\n'
SEMICOLONS = (
    "name;age;score;joined\nZoë;31;1234.5;2024-01-02\nLee, B;7;2.25;2023-12-01\nAnn;40;3;2022-05-06\n"
)
ROWS = [
    {"name": "Zoë", "age": 31, "score": 1234.5, "joined": datetime.date(2024, 1, 2)},
    {"name": "Lee, B", "age": 7, "score": 2.25, "joined": datetime.date(2023, 12, 1)},
    {"name": "Ann", "age": 40, "score": 3.0, "joined": datetime.date(2022, 5, 6)},
]
MANY = "".join(f"{i},{i}\n" for i in range(30_000))

SAVED_AS = {
    "utf-8": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "excel's unicode text": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "points between thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "commas between thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "blank rows": "\n" + CLEAN.replace("Ann", "\n   \n,,,\nAnn") + ",,,\n\n",
    "title": "Members 2024\n" + CLEAN,
    "title and a gap": "Members, by age\n\n" + SEMICOLONS,
    "title padded by a spreadsheet": "Members,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2024-03-01\nBy,admin\n\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators but for the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces after separators": CLEAN.replace(",", ", ").replace(",  B", ", B"),
}


def save(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    table = table_of(data.read_csv(save(tmp_path, SAVED_AS[form])))
    assert table.to_pylist() == ROWS
    assert table.schema.types == [pa.string(), pa.int64(), pa.float64(), pa.date32()]


def test_capital_extensions_and_compression(tmp_path):
    save(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ")
    save(tmp_path, CLEAN, "B.CSV")
    save(tmp_path, "not a table", "notes.txt")
    save(tmp_path, "", "_SUCCESS")
    assert rows_of(data.read_csv(tmp_path, file_extensions=["csv"])) == ROWS + ROWS


AMBIGUOUS = {
    "text late in a column": (
        "a,b\n" + MANY + "1,oops\n",
        "line 30002 has 'oops'.*'b'",
        {"column_types": {"b": "string"}},
    ),
    "a word among numbers": ("a,b\n1,2\n3,x\n4,5\n", "line 3 has 'x'", {"null_values": ["x"]}),
    "a code late in a column": (
        "a,b\n" + MANY + "1,007\n",
        "line 30002 has '007'",
        {"column_types": {"b": str}},
    ),
    "a row of units": ("a,b\nkg,m\n1,2\n3,4\n", "line 2 has 'kg'", {"skip_rows_after_names": 1}),
    "thousands or decimals": ('a,b\nx,"1,234"\ny,"2,500"\n', "'1,234'", {"thousands": ","}),
    "points in a semicolon file": (
        "a;b\n1,5;1.234\n2,5;17\n",
        "'1.234'",
        {"decimal_point": ",", "thousands": "."},
    ),
    "a row of totals": ("a,b\nx,1\ny,2\nTotal,3\n", "line 4 looks like a row of totals", {"skip_footer": 1}),
    "no header": ("1,2.5\n3,4.5\n", "line 1 looks like data", {"column_names": ["a", "b"]}),
    "a title above text": (
        "People\nfirst,last,town\nA,B,C\nD,E,F\n",
        "line 1 names 1 of the 3",
        {"skip_rows": 1},
    ),
    "two separators": ("a,b;c\nx,y;z\n", "',' or by ';'", {"delimiter": ";"}),
    "a short row": (
        "a,b,c\n1,2,3\n4,5\n6,7,8\n",
        "line 3 has 2 fields",
        {"invalid_row_handler": lambda row: "skip"},
    ),
    "an open quote": ('a,b\n1,x\n2,"y\n3,z\n', "quote opened near line 3", {"quote_char": False}),
    "cyrillic": ("a,b\n1,Привет\n".encode("cp1251"), "line 2", {"encoding": "cp1251"}),
    "polish": ("a,b\n1,Wałęsa\n".encode("cp1250"), "line 2", {"encoding": "cp1250"}),
    "japanese": ("a,b\n1,東京です\n".encode("shift_jis"), "line 2", {"encoding": "shift_jis"}),
    "two encodings": ("a,b\n1,é\n".encode() + "2,é\n".encode("cp1252"), "line 3", {"encoding": "cp1252"}),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_file_names_itself_the_cause_and_an_option_that_works(tmp_path, case):
    content, cause, options = AMBIGUOUS[case]
    path = save(tmp_path, content)
    with pytest.raises(ReadError, match=cause) as raised:
        table_of(data.read_csv(path))
    assert str(path) in str(raised.value)
    assert all(option in str(raised.value) for option in options)
    assert len(table_of(data.read_csv(path, **options))) > 0


def test_whole_numbers_that_turn_into_floats_late_are_all_floats(tmp_path):
    table = table_of(data.read_csv(save(tmp_path, "a,b\n" + MANY + "1,0.5\n")))
    assert table["b"].to_pylist() == [*range(30_000), 0.5]
    assert table.schema.types == [pa.int64(), pa.float64()]


def test_a_column_that_starts_empty_takes_its_type_later(tmp_path):
    table = table_of(data.read_csv(save(tmp_path, "a,b\n" + "1,\n" * 40_000 + "2,7\n")))
    assert table["b"].to_pylist() == [None] * 40_000 + [7]


def test_digits_that_a_number_would_change_stay_text(tmp_path):
    path = save(tmp_path, "zip,account,hex,n\n01234,123456789012345678901,0x1F,+5\n90210,5,0x20,-6\n")
    assert rows_of(data.read_csv(path))[0] == {
        "zip": "01234",
        "account": "123456789012345678901",
        "hex": "0x1F",
        "n": 5,
    }


def test_a_single_column_is_not_cut_at_the_odd_separator(tmp_path):
    assert table_of(data.read_csv(save(tmp_path, "tags\na|b\nc|d\n")))["tags"].to_pylist() == ["a|b", "c|d"]


def test_the_header_that_pandas_writes(tmp_path):
    assert rows_of(data.read_csv(save(tmp_path, ",a\n0,x\n1,y\n"))) == [{"": 0, "a": "x"}, {"": 1, "a": "y"}]


def test_files_agree_on_types_whatever_their_dialects(tmp_path):
    save(tmp_path, "a,b\n1,\n", "1.csv")
    save(tmp_path, "b;a\nx;2,5\n", "2.csv")
    save(tmp_path, "", "3.csv")
    assert rows_of(data.read_csv(tmp_path)) == [{"a": 1.0, "b": None}, {"a": 2.5, "b": "x"}]


@pytest.mark.parametrize(
    ("second", "cause"),
    [("a,b\nx,y\n", "column_types"), ("A,b\n1,2\n", "'A' is 'a'"), ("c,d\n1,2\n", "none of those")],
)
def test_files_that_disagree_are_both_named(tmp_path, second, cause):
    save(tmp_path, "a,b\n1,2\n", "1.csv")
    save(tmp_path, second, "2.csv")
    with pytest.raises(ReadError, match=cause) as raised:
        table_of(data.read_csv(tmp_path))
    assert "1.csv" in str(raised.value) and "2.csv" in str(raised.value)


def test_pyarrows_option_objects(tmp_path):
    dataset = data.read_csv(
        save(tmp_path, "junk\n1:x:02/01/2024\n"),
        read_options=pacsv.ReadOptions(skip_rows=1, column_names=["a", "b", "c"]),
        parse_options=pacsv.ParseOptions(delimiter=":"),
        convert_options=pacsv.ConvertOptions(
            column_types={"a": pa.float32()}, include_columns=["c", "a"], timestamp_parsers=["%d/%m/%Y"]
        ),
    )
    table = table_of(dataset)
    assert table.to_pylist() == [{"c": datetime.datetime(2024, 1, 2), "a": 1.0}]
    assert table["a"].type == pa.float32()


def test_what_is_not_text_is_named(tmp_path):
    with pytest.raises(ReadError, match="Excel workbook"):
        table_of(data.read_csv(save(tmp_path, b"PK\x03\x04rest")))
    with pytest.raises(ReadError, match=r"cut\.csv\.gz"):
        table_of(
            data.read_csv(save(tmp_path, gzip.compress(MANY.encode())[:-200], "cut.csv.gz"), skip_rows=0)
        )
    with pytest.raises(TypeError, match="sep"):
        data.read_csv(tmp_path, sep=";")


def test_only_the_needed_columns_are_converted(tmp_path):
    path = save(tmp_path, "a,b\n1,2\n3,x\n4,5\n")
    assert table_of(data.read_csv(path), frozenset("a")).to_pydict() == {"a": [1, 3, 4]}


@settings(max_examples=40)
@given(
    st.lists(st.text('ab ,;"\n\té', max_size=12).map(lambda text: f"x{text}"), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([1, 3000]),
)
def test_quoted_text_survives_the_edges_of_chunks(tmp_path_factory, texts, delimiter, ending, repeats):
    rows = [{"id": i, "text": text} for i, text in enumerate(texts * repeats)]
    out = io.StringIO()
    writer = csv.DictWriter(out, ["id", "text"], delimiter=delimiter, lineterminator=ending)
    writer.writeheader()
    writer.writerows(rows)
    assert rows_of(data.read_csv(save(tmp_path_factory.mktemp("quoted"), out.getvalue()))) == rows
