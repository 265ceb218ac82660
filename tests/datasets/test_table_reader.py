"""What a table's file is read as, and what stops with a question."""

import gzip
import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.names import in_order
from domainbed_drm.datasets.tables.file_formats import read_frame
from domainbed_drm.datasets.tables.own import open_table
from helpers import INLINE, ROOT

PLAIN = "8a43db44dcdb8277ca959ba73cb6d78f"  # plain.csv's digest in the release


@pytest.fixture
def plain(inputs):
    return pd.read_csv(inputs / "plain.csv")


def opened(file, **options):
    return open_table(f"table:{file}", options)


def save_as_stream(frame, name):
    table = pa.table(frame)
    with pa.ipc.new_stream(name, table.schema) as stream:
        stream.write(table)


def table_with(options=None, separator=",", **columns):
    """60 rows, through which each list of cells repeats."""
    columns = {"a": range(60), "domain": ["p", "p", "q", "q"], "label": [0, 1]} | columns
    cells = {name: np.resize(np.array(own, dtype=object), 60) for name, own in columns.items()}
    pd.DataFrame(cells).to_csv("t.csv", sep=separator, index=False)
    return opened("t.csv", **options or {})[1]


@pytest.mark.parametrize(
    "name",
    [
        *("plain.csv", "plain.csv.gz", "plain.csv.zip", "plain.dta", "plain.feather", "plain.jsonl", "plain.arff"),
        *("spaces.dat", "r_table.tsv", "utf16.tsv", "repeated_column.csv"),
    ],
)
def test_each_format_gives_the_same_table(inputs, name):
    info, _ = opened(inputs / name)
    assert (info.digest, info.corrections) == (PLAIN, ())


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.tsv.xz", lambda frame, name: frame.to_csv(name, sep="\t")),
        ("t.jsonl.bz2", lambda frame, name: frame.to_json(name, orient="records", lines=True)),
        ("t.json", lambda frame, name: frame.to_json(name)),
        ("t.json", lambda frame, name: frame.to_json(name, orient="split")),
        ("t.csv.zst", lambda frame, name: Path(name).write_bytes(pa.compress(frame.to_csv().encode(), "zstd"))),
        ("t.arrow", save_as_stream),
        ("t.orc", lambda frame, name: frame.to_orc(name)),
        ("t.parquet", lambda frame, name: frame.rename_axis("mrn").rename(lambda row: 7 * row % 120).to_parquet(name)),
        ("t.train", lambda frame, name: frame.to_csv(name, sep="|")),
        ("aligned.txt", lambda frame, name: frame.to_string(name, index=False)),
        ("r.txt", lambda frame, name: frame.rename(str).to_csv(name, sep=" ", index_label=False, quoting=2)),
        ("r.tsv", lambda frame, name: frame.rename(str).to_csv(name, sep="\t", index_label=False, quoting=2)),
    ],
)
def test_further_formats(plain, name, save):
    save(plain, name)
    assert opened(name)[0].digest == PLAIN


def test_another_format_is_named_and_a_packed_file_has_a_limit(plain):
    plain.to_pickle("t.pkl")
    plain.to_html("t.html")
    for suffix in (".pkl", ".html"):
        with pytest.raises(InputError, match=f"unknown format '{suffix}'"):
            opened(f"t{suffix}")
    Path("t.csv.gz").write_text("not packed")
    with pytest.raises(InputError, match=r"as \.gz"):
        opened("t.csv.gz")
    Path("t.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**19))
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_frame("t.csv.gz", ["label"], max_mb=1)


def test_a_folder_has_a_file_for_each_domain(inputs, plain):
    plain.to_parquet("parts", partition_cols=["domain"])
    for folder in (inputs / "sites", inputs / "mats", "parts"):
        info, table = opened(folder)
        assert info.domains == ("east", "north", "south") and len(table.labels) == 120
        assert list(next(iter(table.inputs.values()))[table.rows_of(1)]) == list(plain.a[plain.domain == "north"])
    assert open_table(f"arrays:{inputs / 'mats'}")[0].digest == opened(inputs / "mats")[0].digest
    Path("own").mkdir()
    plain[["a", "b", "label"]].to_csv("own/train.csv")
    plain[["label", "a"]].to_csv("own/test.csv")
    with pytest.raises(InputError, match="has the columns b"):
        opened("own")
    plain[["label", "b", "a"]].to_csv("own/test.csv")
    with pytest.raises(InputError, match="splits and not domains"):
        opened("own")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("no_header.data", {"label": "0", "domain": "east"}, "header seems to be missing"),
        ("no_header.data", {"label": "1", "domain": "south"}, "header seems to be missing"),
        ("no_header.data", {"columns": ["a", "domain", "label"]}, "has 3 names"),
        ("stray_quotes.csv", {}, "line 11 has a quotation mark"),
        ("codes.csv", {}, "'250' and '250.0' .* categorical"),
        ("masked_labels.npz", {}, "-1 may mark rows without a label"),
        ("na_class.csv", {}, '"NA" stands beside AS, EU'),
        ("sentinel.csv", {}, '"missing": -9999'),
        ("continuous_label.csv", {}, "looks like regression"),
        ("free_text.csv", {}, "'review' holds free text. List it in the dataset option text"),
        ("hub_images.parquet", {}, "'image' holds images .* manifest:"),
        ("date_domain.csv", {}, "120 different dates.* periods"),
    ],
)
def test_what_cant_be_known_is_asked(inputs, name, options, cause):
    with pytest.raises(InputError, match=cause):
        opened(inputs / name, **options)


@pytest.mark.parametrize(
    ("name", "options", "rows", "classes", "domains"),
    [
        ("no_header.data", {"columns": ["a", "b", "domain", "label"]}, 120, "0 1", 3),
        ("stray_quotes.tsv", {}, 900, "0 1", 3),
        ("codes.csv", {"categorical": "label"}, 900, "250 250.0 250.00 250.01", 3),
        ("label_gaps.csv", {}, 753, "0 1", 3),
        ("masked_labels.npz", {"missing": {"label": -1}}, 80, "0 1", 2),
        ("na_class.csv", {"missing": {"label": []}}, 900, "AS EU NA", 3),
        ("na_domain.csv", {}, 105, "0 1", 3),
        ("case_twin_classes.csv", {}, 120, "bIt bit", 3),
    ],
)
def test_rows_classes_and_domains(inputs, name, options, rows, classes, domains):
    info, table = opened(inputs / name, **options)
    assert (len(table.labels), list(table.labels.categories), len(info.domains)) == (rows, classes.split(), domains)


def test_inputs_stay_what_they_are(inputs, plain):
    assert list(opened(inputs / "genotypes.csv")[1].inputs["gene"].categories) == ["AA", "Aa", "aa"]
    assert list(opened(inputs / "heights.csv")[1].inputs["height"].categories) == ["5'10", "5'9", "6'0"]
    assert abs(np.nanmean(opened(inputs / "sentinel.csv", missing=-9999)[1].inputs["b"])) < 0.1
    assert opened(inputs / "sentinel.csv", missing={"b": []})[1].inputs["b"].min() == -9999
    assert "wärme (°c)" in opened(inputs / "latin1.csv")[1].inputs
    found = opened(inputs / "list_column.parquet")[1].inputs
    assert list(found) == ["a[0]", "a[1]", "b"] and list(found["a[1]"]) == list(plain.b)


def test_ignore_works_on_twins_and_repeats(inputs, plain):
    assert list(opened(inputs / "case_twin_columns.csv")[1].inputs) == ["B", "a", "b"]
    assert opened(inputs / "case_twin_columns.csv", ignore="B")[0].digest == PLAIN
    assert list(opened(inputs / "repeated_column.csv", ignore="b")[1].inputs) == ["a"]
    pd.concat([plain, plain.b * 2, plain.label], axis=1).to_csv("t.csv")
    assert list(opened("t.csv")[1].inputs) == ["a", "b", "b.1"]
    assert opened("t.csv", ignore="b.1")[0].digest == PLAIN


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1'234.5", "1 000", "$ 12", "−3", "-"], [1234.5, 1000, 12, -3, np.nan]),
        (["1,23,456", "5%", "1.5e3", "1.234", "１２．５"], [123456, 5, 1500, 1.234, 12.5]),
        (["New\xa0York", "\xa0New York\u200b", "Rome\0"], ["new york", "new york", "rome"]),
        (["1970-01-02", "1970-01-03T12:00:00+02:00", "NA"], [1, 2.5, np.nan]),
        (["02/01/1970", "13/01/1970"], [1, 12]),
        (["1/2/70 6:00", "1/13/70"], [1.25, 12]),
        (["02.01.1970", "3 Jan 1970", "Jan 4, 1970"], [1, 2, 3]),
        (["0 days 12:00:00", "2 days 00:00:00"], [0.5, 2]),
        (["1", "2", "3+"], ["1", "2", "3+"]),
        (["(1,200.50)", "($3)", "0.75-", "4"], [-1200.5, -3, -0.75, 4]),
        (["1", "1-", "2"], ["1", "1-", "2"]),
        ([-9, -4, 0, 30], [-9, -4, 0, 30]),
        ([99, *[0, 1, 3] * 20], [99, *[0, 1, 3] * 19, 0, 1]),
    ],
)
def test_cells(cells, expected):
    np.testing.assert_array_equal(list(table_with(x=cells).inputs["x"][: len(cells)]), expected)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"x": [0, 1] * 29 + [0, "oops"]}, "row 61 has 'oops'"),
        ({"x": ["2020-01-01"] * 59 + ["soon"]}, "row 61 has 'soon'"),
        ({"x": ["01/02/2020", "03/02/2020"]}, "its day or its month first"),
        ({"x": ["950", "1.200"], "separator": ";"}, "decimals or thousands"),
        ({"x": [20, 50, 70, 998, 999]}, "999 in the column 'x'"),
        ({"x": [20, 5000, 90000, -999]}, "-999 in the column 'x'"),
        ({"x": [1, 2, -32768]}, "-32768 in the column 'x'"),
        ({"x": [1, 2, 9.96921e36]}, r"9.96921e\+36 in the column 'x'"),
        ({"x": [*range(12), -1000]}, "-1000 in the column 'x'"),
        ({"x": [1, 2, 3, "Unknown"]}, "row 5 has 'Unknown'"),
        ({"x": [f"{weight / 2} kg" for weight in range(60)]}, "numbers with units"),
        ({"label": ["yes", "no", "Unknown"]}, '"Unknown" may mark rows without a label'),
        ({"label": ["yes", "no", -1]}, "-1 may mark"),
        ({"label": [0, 1, 255]}, "255 may mark"),
        ({"label": [0, -1, 0, 1]}, "-1 may mark"),
        ({"label": [*range(30, 60)]}, "regression"),
        ({"domain": ["p", "q", "missing"]}, '"missing" may mark rows without a domain'),
        ({"domain": [1, 2, -9999]}, "-9999 may mark rows without a domain"),
        ({"label": ["yes", "no", "Yes"]}, "'Yes' and 'yes'"),
        ({"label": [0, 1, 2, -1]}, "-1 may mark"),
        ({"label": [0, 1, 999]}, "999 may mark"),
        ({"label": range(0, 6000, 100)}, "regression"),
        ({"domain": ["EU", "NA", "APAC"], "x": [1, "NA"]}, '"NA" stands beside'),
    ],
)
def test_doubtful_cells(columns, cause):
    with pytest.raises(InputError, match=cause):
        table_with(**columns)


def test_names_that_look_like_gaps():
    for classes in (["-1", "0", "1"], ["Mild", "None", "Severe"], ["+", "-", "0"]):
        assert list(table_with(label=classes).labels.categories) == classes
    assert list(table_with(label=["yes", "no", "None"]).labels.categories) == ["no", "yes"]
    for gaps, classes in (([], ["a", "b", "unknown"]), ("unknown", ["a", "b"])):
        assert list(table_with({"missing": {"label": gaps}}, label=["a", "b", "unknown"]).labels.categories) == classes
    assert list(table_with(domain=["EU", "NA", "n/a"]).domains.categories) == ["EU", "NA"]


def test_every_line_is_read_or_counted(caplog):
    lines = ["Our study", "x,note,domain,label", '1,"two', 'lines",p,0', "# a remark", "", "2,,q,1"]
    lines += ["X,Note,Domain,Label", "3,,q,", "Source: us"]
    Path("t.csv").write_text("\n".join(lines))
    info, table = opened("t.csv")
    assert list(table.inputs["x"]) == [1, 2] and "no label or no domain: 9" in caplog.text
    assert info.understanding.endswith("4 lines of titles, comments or further headers (1, 5, 8, 10)")


def test_a_program_may_leave_out_all_empty_cells_at_the_ends_of_lines():
    Path("t.tsv").write_text("domain\tlabel\tx\np\t0\np\t1\t5\nq\t0\n")
    np.testing.assert_array_equal(opened("t.tsv")[1].inputs["x"], [np.nan, 5, np.nan])


def test_a_long_file_has_one_spelling_throughout():
    Path("t.csv").write_text("code,domain,label\n" + "007,p,0\n" * 270_000 + "007,q,1\nx1,q,1\n" * 20_000)
    assert list(opened("t.csv")[1].inputs["code"].categories) == ["007", "x1"]


def test_a_column_of_formulas_without_values_is_named(plain, caplog):
    plain[:9].assign(total="=A2+B2").to_excel("t.xlsx", index=False)
    opened("t.xlsx")
    assert "wholly empty: total" in caplog.text


def test_parquets_types_survive():
    columns = {"domain": [2**60 + 1, 2**60 + 2, None], "label": [0, 1, 0]}
    columns |= {"stay": pa.array([43200, 86400, None], pa.duration("s")), "day": pa.array([1, 2, 3], pa.date32())}
    pq.write_table(pa.table(columns), "t.parquet")
    info, table = opened("t.parquet")
    assert info.domains == (str(2**60 + 1), str(2**60 + 2))
    assert list(table.inputs["stay"]) == [0.5, 1] and list(table.inputs["day"]) == [1, 2]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%Y-%b-%d", "%Y%m%dT%H%M%SZ", "%A, %B %d, %Y", "%d%b%y"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S +0100 %Y", "%Y-%m-%d %I:%M %p EST", "%YQ%q"),
    ],
)
def test_a_date_is_no_category_however_it_is_written(form):
    dates = pd.period_range("2019-10-01", periods=4, freq="Q").asfreq("D", "start").strftime(form).tolist()
    assert list(table_with(day=dates).inputs["day"][:4]) == [18170, 18262, 18353, 18444]
    assert list(table_with({"periods": "year"}, domain=dates).domains.categories) == ["2019", "2020"]


def test_what_only_resembles_a_date():
    for words in (["Market 2019", "Junior 2020"], ["1234-05", "4321-11"], ["2019-20", "2020-21"], ["May", "June"]):
        assert table_with(kind=words).readings["kind"]["kind"] == "categories"
    months = [f"{year}-{month:02}" for year in (2019, 2020) for month in range(1, 11)]
    assert list(table_with(domain=months).domains.categories) == months
    with pytest.raises(InputError, match="has 'Nov-19'"):  # as days, these would be cut out of order
        table_with({"periods": 2}, domain=["Nov-19", "Dec-19", "Jan-20", "Feb-20"])


def test_periods(inputs):
    file = inputs / "date_domain.csv"
    assert opened(file, periods="year")[0].domains == ("2019", "2020", "2021")
    assert opened(file, periods="month")[0].domains[:2] == ("2019-01", "2019-02")
    info, table = opened(file, periods=4)
    assert info.domains[0] == "2019-01-01 to 2019-09-19" and list(table.domains.codes) == sorted([0, 1, 2, 3] * 30)
    assert list(table_with({"periods": 2}, domain=[100, 9, 20, 5]).domains.categories) == ["5 to 9", "20 to 100"]
    for dates in ([20191231, 20200101], [2019, 2020], ["31.12.2019", "1.1.2020"]):
        assert list(table_with({"periods": "year"}, domain=dates).domains.categories) == ["2019", "2020"]
    with pytest.raises(InputError, match="row 2 has 'p'"):
        table_with({"periods": "year"})


def test_numbered_domains_are_in_order_and_never_meet_an_old_sweeps_indices(inputs, cli, refused):
    assert in_order(["site10", "site2"]) == ["site2", "site10"] and in_order(["b1", "a2"]) == ["a2", "b1"]
    file = inputs / "numbered_domains.csv"
    info, _ = opened(file)
    assert info.domains == tuple(map(str, range(1, 13))) and info.corrections == ("numeric_order",)
    old, _ = opened(file, categorical="domain")
    assert (old.digest, old.domains[1], old.corrections) == ("63ee64d8af7c57d49654ab16cee83391", "10", ())

    launch = ["sweep", "launch", "--datasets", f"table:{file}", "--algorithms", "ERM", "--output_dir", "out", *INLINE]
    launch += ["--n_hparams", 1, "--n_trials", 1, "--steps", 1, "--test_envs", 1, "--skip_confirmation"]
    cli(*launch, "--dataset_options", json.dumps({"categorical": "domain"}))
    assert "different dataset" in refused(*launch)


def test_gaps_in_arrays():
    x, roles = np.random.RandomState(0).randn(60, 2, 8).astype(np.float32), {"y": [0, 1] * 30, "domain": [0, 1, 2] * 20}
    x[::5, 0, 0] = -999.9
    np.savez("rows.npz", x=x[:, 0], **roles)
    assert np.isnan(opened("rows.npz", missing=-999.9)[1].inputs["x0"]).sum() == 12
    np.savez("series.npz", x=x, **roles)
    with pytest.raises(InputError, match="is unlike all other values of x"):
        opened("series.npz")
    assert opened("series.npz", missing=[])[1].series.shape == x.shape


def test_ordinary_data_brings_no_question_and_has_no_copies(shared):
    files = sorted((shared / "data/suite").glob("*.npz"))
    assert files and not any(opened(file)[1].ties.copies.any() for file in files)


def test_a_clean_table_is_what_it_was_in_the_release(shared):
    options = tomllib.loads((ROOT / "sweep/heart.toml").read_text())["dataset_options"]
    info, _ = opened(shared / "data/heart.csv", **options)
    assert info.digest == "4159075c276d66b110a27208b369e0b0" and "no_rare_categories" not in info.corrections
