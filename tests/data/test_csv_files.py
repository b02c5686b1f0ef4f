import csv
import datetime
import gzip
import io

import pyarrow as pa
import pyarrow.csv as pacsv
import pytest
from hypothesis import given, settings, strategies as st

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
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "points between thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "all in quotes": '"' + SEMICOLONS.replace(";", '","').replace("\n", '"\n"')[:-1],
    "title above decimal commas": "Members\n\n" + SEMICOLONS.replace(".", ","),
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
    "a code late in a column": (
        "a,b\n" + MANY + "1,007\n",
        "line 30002 has '007'",
        {"column_types": {"b": str}},
    ),
    "a row of units": (
        "a,b\nkg,m\n1,2\n3,4\n",
        "line 2 looks like a second header",
        {"skip_rows_after_names": 1},
    ),
    "thousands or decimals": ('a,b\nx,"1,234.5"\ny,2\n', "'1,234.5'", {"thousands": ","}),
    "units of some columns": ("a,b,c\n,-,kg\n0,1,2\n5,3,4\n", "line 2", {"skip_rows_after_names": 1}),
    "the unit of one column": ("a,b\n,$\nx,1\ny,2\n", "line 2", {"skip_rows_after_names": 1}),
    "names of groups": ("People,\nfirst,last\nA,B\n", "line 1 names only 1", {"skip_rows": 1}),
    "spaces between thousands": ("a;b\n1\u00a0200;2,5\n7;3\n", "line 2", {"thousands": " "}),
    "a title or a name": ("Members 2024\n" + SEMICOLONS, "line 1 may be a title", {"skip_rows": 1}),
    "a country that looked missing": (
        "a,b\n" + "1,NA\n" * 40_000 + "2,US\n",
        "line 40002 has 'US'",
        {"column_types": {"b": str}},
    ),
    "a late float that would round": (
        f"a,b\n{MANY}1,0.5\n{MANY}1,{2**53 + 1}\n",
        "line 60003",
        {"column_types": {"b": str}},
    ),
    "points in a semicolon file": (
        "a;b\n1,5;1.234\n2,5;17\n",
        "'1.234'",
        {"decimal_point": ",", "thousands": "."},
    ),
    "a row of totals": ("a,b\nx,1\ny,2\nTotal,3\n", "line 4 looks like a row of totals", {"skip_footer": 1}),
    "no header": ("1,2.5\n3,4.5\n", "line 1 looks like data", {"column_names": ["a", "b"]}),
    "a title above text": (
        "People\nfirst,last,town\nA,B,C\nD,E,F\n",
        "line 2 has 3 fields where the header has 1",
        {"skip_rows": 1},
    ),
    "two separators": ("a,b;c\nx,y;z\n", "',' or by ';'", {"delimiter": ";"}),
    "a short row": (
        "a,b,c\n1,2,3\n4,5\n6,7,8\n",
        "line 3 has 2 fields",
        {"invalid_row_handler": lambda row: "skip"},
    ),
    "an open quote": ('a,b\n1,x\n2,"y\n3,z\n', "quote opened near line 3", {"quote_char": False}),
    "stray quotes around rows": (
        'a,b\n1,"Al\n2,y\n3,7" disc\n4,w\n',
        "line 2 has text",
        {"quote_char": False},
    ),
    "a quoted word": ('a,b\n1,"x"\n2,"Best" buy\n', "line 3", {"invalid_row_handler": lambda row: "skip"}),
    "backslashes": ('a,b\n1,"say \\"hi\\""\n2,y\n', "line 2 has text after", {"escape_char": "\\"}),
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


@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "90210"],
        ["123456789012345678901", "5"],
        ["0x1F", "0x20"],
        ["+33123456789", "+15550100"],
        ["10,200,300", "1,000"],
        ["1,5", "2,5"],
        [*map(str, range(40)), "MT"],
        ["1", "#DIV/0!", "NA"],
        ["9007199254740993", "0.5"],
        ["0.123456789012345678", "1.5"],
        ["99999999999999.99", "1.00"],
        ["2310009E13", "1234"],
        ["1e999", "2"],
        ["1e-999", "2"],
        ["9999-12-31 23:59:59.999999999"],
        ["01/02/2024", "13/02/2024"],
    ],
)
def test_text_that_a_type_would_change_stays_text(tmp_path, cells):
    path = save(tmp_path, "n,v\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    assert table_of(data.read_csv(path))["v"].to_pylist() == cells


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("note\nkind|at\nx|1\ny|2\n", {"note": ["kind|at", "x|1", "y|2"]}),
        ("note\nkind;at\nx;1\ny;2\n", {"note": ["kind;at", "x;1", "y;2"]}),
        ("a;b\n1,5;2,5\n3,5;4,5\n", {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("a\n99999999999999.97\n1e5\n", {"a": [99999999999999.97, 1e5]}),
        ("a\tb\n1,5\t2\n", {"a": ["1,5"], "b": [2]}),
        ('a\n1\n""\n\n3\n', {"a": [1, None, 3]}),
        ('a,b\nx,1\n,\n"",\n"",""\n', {"a": ["x", None, ""], "b": [1, None, None]}),
        ("a,b\n#1,'x'\n2,5\" nail\n", {"a": ["#1", "2"], "b": ["'x'", '5" nail']}),
        ("town,2023,2024\nx,1,2\n", {"town": ["x"], "2023": [1], "2024": [2]}),
        ("a,b\nNA,NA\n1,2\n3,4\n5,6\n", {"a": [None, 1, 3, 5], "b": [None, 2, 4, 6]}),
        ("a,a\n18446744073709551615,1\n", {"a": [2**64 - 1], "a_1": [1]}),
        ('"a","b"\n"1",1\n,2\n', {"a": ["1", None], "b": [1, 2]}),
        ("a\n9999-12-31 00:00:00.5\n", {"a": [datetime.datetime(9999, 12, 31, 0, 0, 0, 500_000)]}),
    ],
)
def test_files_that_could_be_misread(tmp_path, content, expected):
    assert table_of(data.read_csv(save(tmp_path, content))).to_pydict() == expected


def test_a_wide_table_below_a_title(tmp_path):
    lines = ["Readings", "", ";".join(f"c{i}" for i in range(300)), *[";".join(["1,5"] * 300)] * 3]
    table = table_of(data.read_csv(save(tmp_path, "\n".join(lines))))
    assert table.shape == (3, 300) and table["c299"].to_pylist() == [1.5] * 3


def test_a_word_for_null_is_text_where_other_files_have_text(tmp_path):
    save(tmp_path, "country,n\nNA,1\n", "1.csv")
    save(tmp_path, "country,n\nUS,2\n", "2.csv")
    assert table_of(data.read_csv(tmp_path))["country"].to_pylist() == ["NA", "US"]


def test_a_day_that_does_not_exist_is_not_moved(tmp_path):
    dataset = data.read_csv(
        save(tmp_path, "a,b\n31/02/2024,1\n"), timestamp_parsers=["%d/%m/%Y"], column_types={"a": "date32"}
    )
    with pytest.raises(ReadError, match="line 2 has '31/02/2024'"):
        table_of(dataset)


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
    path = save(tmp_path, "a,b\n" + MANY + "7,x\n")
    assert table_of(data.read_csv(path), frozenset("a")).to_pydict() == {"a": [*range(30_000), 7]}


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


def test_a_handler_gets_each_misquoted_record_once(tmp_path):
    seen = []
    path = save(tmp_path, 'a,b\r\n1,"x" y\r\n2,"p,""q""\r\n"\r\n3,"z"z,9\r\n4,é"')
    dataset = data.read_csv(path, invalid_row_handler=lambda row: seen.append(row.text) or "skip")
    assert table_of(dataset).to_pydict() == {"a": [2, 4], "b": ['p,"q"\r\n', 'é"']}
    assert seen == ['1,"x" y', '3,"z"z,9']
