"""Reading CSV files in many dialects and layouts, on both engines."""

import csv
import datetime
import gzip
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.io.reading.input_reader import read_source

CLEAN = "ref,größe,n\n007,3.25,1\n#12,-1.5,20\né,40.0,300\n"
ROWS = [("007", 3.25, 1), ("#12", -1.5, 20), ("é", 40.0, 300)]
SPACED = "  ref   größe n\n007  3.25\t 1\n#12  -1.5   20 \n\né  40.0  300\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
LONG = "name,x,y\n" + "".join(f"a{i},{i},{i}.5\n" for i in range(500))


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def read_csv(read_rows, write_file):
    return lambda content, name="table.csv", **settings: read_rows(
        write_file(content, name), **settings
    )


def to_tuples(table):
    return [tuple(row.values()) for row in table.to_pylist()]


VARIANTS = {
    "excel": ("\ufeffReport;;\n;;\n" + GERMAN + ";;\n \n").replace("\n", "\r\n"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "spaces": SPACED,
    "totals": CLEAN + "Total,41.75,321\n",
    "old mac": CLEAN.replace("\n", "\r"),
    "padded quotes": '"ref", "größe", "n"\n"007", 3.25, "1"\n"#12", -1.5, 20\n"é", 40.0, 300',
}


@pytest.mark.smoke
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_of_a_file_gives_the_same_rows(read_csv, variant):
    table = read_csv(VARIANTS[variant])
    assert table.schema == pa.schema({"ref": pa.string(), "größe": pa.float64(), "n": pa.int64()})
    assert to_tuples(table) == ROWS


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Größe €"), ("cp932", "表①～ソ"), ("cp949", "똠방각하"), ("mac_roman", "Größe")],
)
def test_a_named_encoding_keeps_every_letter(read_csv, encoding, word):
    table = read_csv(f"{word}|x\n{word}|1\n".encode(encoding), encoding=encoding)
    assert table.to_pylist() == [{word: word, "x": 1}]


def test_a_detected_encoding_warns_unless_it_is_utf_8(engine, write_file):
    text = "title,x\n" + "canción de mañana,1\n" * 30
    detected = read_source(engine, str(write_file(text.encode() + b"\xe9,2\n")), ReadSettings())
    (warning,) = detected.warnings
    assert detected.metadata["encodings"][0] in warning and "--encoding" in warning
    valid = read_source(engine, str(write_file(text + "\ufffd,2\n")), ReadSettings())
    assert (valid.warnings, valid.metadata["encodings"], valid.rows.count()) == ([], ["utf-8"], 31)


def test_a_compressed_file_without_header(read_csv):
    content = gzip.compress(b"\xef\xbb\xbf1\t2.5\n3\t4.5\n")
    assert to_tuples(read_csv(content, "at 12:00.tsv.gz")) == [(1, 2.5), (3, 4.5)]


def test_type_inference_is_lossless(read_csv):
    table = read_csv(
        "a.b,`c`,day,ok,price,note,long,A.B,\n"
        'NA,1,2024-02-29,TRUE,"$1,200.50","two\nlines",12345678901234567890,1,\n'
        '2.5,?,,false,−$3,"say ""hi"" \\",22345678901234567890,-inf,\n'
        "NaN, +3 ,2024-03-01,NA,$40,NA,32345678901234567890,1e3,\r\n"
    )
    assert {name: tuple(values) for name, values in table.to_pydict().items()} == {
        "a.b": (None, 2.5, None),
        "`c`": (1, None, 3),
        "day": (datetime.date(2024, 2, 29), None, datetime.date(2024, 3, 1)),
        "ok": (True, False, None),
        "price": (1200.5, -3, 40),
        "note": ("two\nlines", 'say "hi" \\', "NA"),
        "long": ("12345678901234567890", "22345678901234567890", "32345678901234567890"),
        "A.B_2": (1, float("-inf"), 1000),
    }


def test_custom_missing_markers_become_null(read_csv):
    assert to_tuples(read_csv("x;y\n1,5;***\n***;-999\n", missing=("***", "-999"))) == [
        (1.5, None),
        (None, -999),
    ]


@pytest.mark.parametrize("quoted_cell", ['"two\nlines"', '"two\\"\nlines"'])
def test_late_rows_decide_types_and_quoting(read_csv, quoted_cell):
    table = read_csv(LONG + quoted_cell + ",007,1\n")
    assert table.schema.types == [pa.string(), pa.string(), pa.float64()]
    assert to_tuples(table)[499:] == [
        ("a499", "499", 499.5),
        (quoted_cell[1:-1].replace("\\", ""), "007", 1),
    ]


@pytest.mark.parametrize("row", ["late,1", "late,1,2,3"])
def test_a_late_ragged_row_is_refused(read_csv, row):
    with pytest.raises(InputError, match=f"the row '{row}' is ragged"):
        read_csv(LONG + row + "\na,1,2\n")


@pytest.mark.parametrize("start", [LONG, "name,x,y\n"], ids=["late", "early"])
@pytest.mark.parametrize("last", ['f"', "f"], ids=["closed", "open"])
def test_a_stray_quote_never_merges_rows(read_csv, start, last):
    names = ['"a', "b", "c", "d", "e", last, "g"]
    text = start + "".join(f"{name},1,2\n" for name in names)
    assert read_csv(text.replace(",", "\t"))["name"].to_pylist()[-7:] == names
    with pytest.raises(InputError, match="quote"):
        read_csv(text)


def test_a_late_change_of_encoding_is_refused(read_csv, monkeypatch):
    monkeypatch.setattr("ensemble_lib.io.reading.text.HEAD_BYTES", 1000)
    with pytest.raises(InputError, match="Jos.*--encoding"):
        read_csv((LONG + "José,1,2\n").encode("cp1252"))


def test_every_skipped_row_is_counted(engine, write_file):
    body = "a,1,2\n,,\nb,3,4\n\nname,x,y\n \nSales\nc,5,6\nTotal,9,12\n"
    text = "Sales\nname,x,y\n,cm,kg\n" + "d,0,0\n" * 500 + body
    source = read_source(engine, str(write_file(text)), ReadSettings())
    assert source.metadata["skipped"] == {"empty": 3, "titles": 4, "totals": 1}
    assert source.rows.count() == 503


def test_rows_are_skipped_by_index_and_their_duplicates_are_kept(read_csv):
    assert to_tuples(read_csv("1,2\n3,4\n1,2\n", skip_rows=1)) == [(3, 4), (1, 2)]


def test_columns_of_several_files_are_matched_by_name(read_rows, write_file, tmp_path):
    for name, content in {
        "day=1/a.csv": "# Monday\nx,y\n1,2\n",
        "day=1/b.csv": "# Tuesday\n# late\nx,y\n3,4\n",
        "day=2/c.csv": "Y;z;x\n6,5;new;5\n",
        "day=2/empty.csv": "",
        "day=2/README.md": "# Notes",
    }.items():
        write_file(content, name)
    table = read_rows(tmp_path)
    assert table.column_names == ["x", "y", "z", "day"]
    assert to_tuples(table) == [(1, 2, None, 1), (3, 4, None, 1), (5, 6.5, "new", 2)]


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
def test_options_for_sparks_reader_reach_it(read_csv):
    table = read_csv("x,y\n1,2\n3,void\n5,6\n", read_option={"nullValue": "void"})
    assert to_tuples(table) == [(1, 2), (3, None), (5, 6)]


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
@pytest.mark.parametrize("cell", ["plain", '"two\nlines"'])
def test_spark_may_cut_a_file_anywhere(engine, write_file, cell):
    from ensemble_lib.engines.spark.context import override_conf

    path = write_file("Title\n\nname,x\n" + "".join(f"{cell},{n}\n" for n in range(300)))
    with override_conf(engine.spark, {"spark.sql.files.maxPartitionBytes": "1001"}):
        frame = engine.to_frame(read_source(engine, str(path), ReadSettings()).rows)
        assert sorted(frame.collect()) == [(cell.strip('"'), n) for n in range(300)]


@given(
    texts=st.lists(st.text('ab ,;"\n\té', max_size=6).map("t{}t".format), min_size=3, max_size=30),
    block_bytes=st.integers(40, 200),
    end=st.sampled_from(["\n", "\r\n"]),
    cache_bytes=st.integers(0, 2_000),
)
def test_text_is_preserved_at_any_block_size(
    tmp_path_factory, texts, block_bytes, end, cache_bytes
):
    written, path = io.StringIO(), tmp_path_factory.mktemp("blocks") / "table.csv"
    expected = [(number, text, number) for number, text in enumerate(texts)]
    csv.writer(written, lineterminator=end).writerows([("m", "text", "n"), *expected])
    path.write_bytes(written.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ensemble_lib.engines.local.local_engine.BLOCK_BYTES", block_bytes)
        patch.setattr("ensemble_lib.io.reading.cell_cache.MAX_CACHE_BYTES", cache_bytes)
        source = read_source(LocalEngine(2), str(path), ReadSettings(delimiter=","))
        assert (
            to_tuples(pa.Table.from_batches(source.rows.to_engine_rows().iter_batches()))
            == expected
        )


ANSWERS = [(a, b, c) for a in ("yes", "no") for b in ("yes", "no") for c in ("yes", "no")] * 3
NUMBERS = "".join(f"c{n},{n + 10},{3 * n + 50},{900 - n}\n" for n in range(24))
LAYOUTS = {
    "index without a name": (
        ",a,b,c\n" + "".join(f"p{n},{','.join(r)}\n" for n, r in enumerate(ANSWERS)),
        "_c0,a,b,c",
    ),
    "answers without a header": ("".join(",".join(row) + "\n" for row in ANSWERS), "_c0,_c1,_c2"),
    "one column of phrases": ("plan\n" + "Gold plan\nFree plan\n" * 12, "plan"),
    "years": ("land,2019,2020,2021\n" + NUMBERS, "land,2019,2020,2021"),
    "months": ("who,1,2,3\n" + NUMBERS, "who,1,2,3"),
    "row names of R": ("a\tb\tc\n" + NUMBERS.replace(",", "\t"), "_c0,a,b,c"),
    "source": ("n,a,b,c\n" + NUMBERS + "\nSource: the shop\n(24 rows affected)\n\x1a", "n,a,b,c"),
    "padded note": ("n,a,b,c\n" + NUMBERS + ",,,\nSource: the shop,,,\n", "n,a,b,c"),
    "total and mean": ("n,a,b,c\n" + NUMBERS + "Total,516,,\nAverage,21.5,,\n", "n,a,b,c"),
    "first row of missing values": ("n,a,b,c\nm,-,-,-\n" + NUMBERS.partition("\n")[2], "n,a,b,c"),
}


@pytest.mark.parametrize("engine", ["local"], indirect=True)
@pytest.mark.parametrize("variant", LAYOUTS)
def test_all_rows_and_no_others_are_data(read_csv, variant):
    table = read_csv(LAYOUTS[variant][0])
    assert (",".join(table.column_names), table.num_rows) == (LAYOUTS[variant][1], 24)


@pytest.mark.parametrize("engine", ["local"], indirect=True)
@pytest.mark.parametrize(
    "lines",
    [
        ['1,2,"oops, no close', "3,4,b", '5,6,"fine"'],
        ['1,2,"a', "", "3,4,b", '5,6,tv 5"'],
        ['1,2,"a', '3,4,b"'],
    ],
    ids=range(3),
)
def test_a_stray_quote_is_detected_by_numeric_columns(read_csv, lines):
    start = "x,y,note\n" + "7,8,z\n" * 9
    with pytest.raises(InputError, match="stray quote"):
        read_csv(start + "\n".join(lines))
    address = "Flat 1, 2 High St, Leeds\nYorks, UK, EU"
    assert read_csv(start + f'1,2,"{address}"')["note"][-1].as_py() == address


def test_accounting_formats_are_parsed(read_csv):
    table = read_csv('a,b\n$31.42,1.50\n($5),(2.25)\n$-,3\n0,"(1,200.50)"\n')
    assert table.to_pydict() == {"a": [31.42, -5, 0, 0], "b": [1.5, -2.25, 3, -1200.5]}
