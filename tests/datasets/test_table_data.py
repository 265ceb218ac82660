"""Tables of numbers, from the file to a model's predictions."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.tables.leaks import suspect_columns
from domainbed_drm.datasets.tables.own import open_table
from domainbed_drm.training.batches.run_data import open_data
from helpers import INLINE, outcome, records, train
from made_up_runs import write_run

OPTIONS = {"label": "ill", "domain": "site"}
FLAGS = ["--dataset_options", json.dumps(OPTIONS)]


@pytest.fixture
def frame():
    """A patient is ill if the dose is above 1,500."""
    stream = np.random.RandomState(0)
    dose = stream.uniform(0, 3000, 120).round(2)
    made = pd.DataFrame(
        {"site": np.repeat(["Zürich", "NA", "c"], 40), "dose": dose, "age": stream.randint(20, 60, 120)}
    )
    made["ward"] = stream.choice(["east", "west, old", None], 120)
    made["smokes"] = stream.rand(120) < 0.5
    made["ill"] = (dose + stream.normal(0, 300, 120) > 1500).astype(int)
    made.loc[::7, "age"] = np.nan
    made.to_csv("clean.csv", index=False)
    return made


def save_excel(frame, name):
    with pd.ExcelWriter(name) as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Patients", startrow=2, startcol=1, index=False)


def with_thousands(frame, marks):
    return frame.assign(dose=[f"{dose:,.2f}".translate(str.maketrans(",.", marks)) for dose in frame.dose])


def text(frame, **options):
    return frame.to_csv(index=False, **options)


SAVED = {
    "index.csv": lambda frame, name: frame.to_csv(name),
    "german.csv": lambda frame, name: frame.to_csv(name, sep=";", decimal=",", index=False, encoding="cp1252"),
    "thousands.csv": lambda frame, name: with_thousands(frame, ".,").to_csv(name, sep=";", decimal=",", index=False),
    "quoted.csv": lambda frame, name: with_thousands(frame, ",.").to_csv(name, index=False, encoding="utf-8-sig"),
    "unicode.txt": lambda frame, name: frame.to_csv(name, sep="\t", index=False, encoding="utf-16", na_rep="n/a"),
    "title.csv": lambda frame, name: Path(name).write_text(
        f'Our "patients, 2024\n\n{text(frame, na_rep="?")}\n,,,\n', "utf-8"
    ),
    "joined.csv": lambda frame, name: Path(name).write_text(text(frame[:50]) + text(frame[50:]), "utf-8", newline="\r"),
    "columns.csv": lambda frame, name: frame.iloc[:, ::-1].rename(columns=lambda c: f" {c.upper()} ").to_csv(name),
    "floats.csv": lambda frame, name: frame.astype({"ill": float}).assign(ward=frame.ward.str.upper()).to_csv(name),
    "comment.csv": lambda frame, name: Path(name).write_text("# " + text(frame), "utf-8"),
    "nullable.parquet": lambda frame, name: frame.reindex(range(121)).convert_dtypes().to_parquet(name),
    "book.xlsx": save_excel,
    "typed.parquet": lambda frame, name: (
        frame.astype({"age": "Int64", "ward": "category"}).set_index("site").to_parquet(name)
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_a_clean_one(frame, name, caplog):
    SAVED[name](frame, name)
    info, table = open_table(f"table:{name}", OPTIONS)
    assert info.domains == ("NA", "Zürich", "c") and list(table.labels.categories) == ["0", "1"]
    np.testing.assert_allclose([table.inputs["dose"], table.inputs["age"]], [frame.dose, frame.age])
    assert list(table.inputs["ward"].categories) == ["east", "west, old"]
    assert info.digest == open_table("table:clean.csv", OPTIONS)[0].digest and not caplog.text


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (lambda clean: "", {}, "is empty"),
        (lambda clean: clean, {"label": "sick"}, "'sick' is missing; found site, dose"),
        (lambda clean: clean, {"ignore": "name"}, "'name' is missing"),
        (lambda clean: clean, {"ignored": "age"}, "Did you mean ignore"),
        (lambda clean: clean, {"ignore": ["dose", "age", "ward", "smokes"]}, "no column is left"),
        (lambda clean: clean.replace("age", "ill", 1), {}, "'ill' is given twice"),
        (lambda clean: clean + "c,1,east,True,1\n", {}, "line 122 has fewer cells"),
        (lambda clean: clean + "c,<5,1,east,True,1\n", {}, "'dose' holds numbers, but row 122 has '<5'"),
        (lambda clean: clean + "c,1,5,1,east,True,1\n", {}, "line 122 .* more cells"),
        (lambda clean: clean + 'c,"1,5",1,east,True,1\n', {}, "row 122 has '1,5'.* other decimal mark"),
        (lambda clean: clean + "c.,1,1,east,True,1\n", {}, "'c' and 'c.' differ only"),
        (lambda clean: clean + "C,1,1,east,True,1\n", {}, "differ only in letter case"),
        (lambda clean: clean + "".join(f"d{n},1,1,east,True,1\n" for n in range(998)), {}, "1,001 domains"),
        (lambda clean: clean + "".join(f"c,1,1,east,True,{n}\n" for n in range(1001)), {}, "limit is 1,000 classes"),
    ],
)
def test_faulty_tables(frame, spoil, options, cause):
    Path("bad.csv").write_text(spoil(Path("clean.csv").read_text("utf-8")), "utf-8")
    with pytest.raises(InputError, match=cause):
        open_table("table:bad.csv", OPTIONS | options)


def test_rows_without_a_label_are_named_and_codes_can_be_gaps(frame, caplog):
    frame.assign(ill=frame.ill.mask(frame.index == 3), age=frame.age.fillna(-9)).to_csv("coded.csv", index=False)
    _, table = open_table("table:coded.csv", OPTIONS | {"missing": {"Age": [-9]}})
    np.testing.assert_array_equal(table.inputs["age"], frame.age.drop(3))
    assert caplog.text.endswith("with no label or no domain: 5\n")


@pytest.mark.parametrize(
    ("cells", "other", "options", "numbers", "warned"),
    [
        ("0,759 1,256", "I25.1", {}, [0.759, 1.256], False),
        ("2.507 1.012", "7", {}, [2.507, 1.012], True),
        ("2.507 1.012", "7", {"decimal": ","}, [2507, 1012], False),
        ("2.507 1.012", "0,5", {}, [2507, 1012], False),
        ("0.900 1.012", "0,5", {}, [0.9, 1.012], False),
        ("- 1,5", "7", {}, [np.nan, 1.5], False),
    ],
)
def test_a_column_has_one_decimal_mark_and_a_guess_is_said(cells, other, options, numbers, warned, caplog):
    Path("t.csv").write_text(
        "site;ill;x;other\n" + "".join(f"s{n};{n};{x};{other}\n" for n, x in enumerate(cells.split()))
    )
    np.testing.assert_array_equal(open_table("table:t.csv", OPTIONS | options)[1].inputs["x"], numbers)
    assert bool(caplog.text) == warned


def test_what_may_be_a_slip_brings_a_warning(frame, cli, caplog):
    Path("t.csv").write_text("site,ill,x,y\na,1,-,2\nb,0,+,3\nb,NA,+,3\n")
    _, table = open_table("table:t.csv", OPTIONS)
    assert list(table.labels.categories) == ["0", "1"] and "-" in table.inputs["x"].categories
    assert "no domain: 4" in caplog.text
    assert "warning" not in cli("check", "dataset", "table:clean.csv", *FLAGS).err
    model = dg.fit_model(dataset=frame, dataset_options=OPTIONS, steps=1, output="m.pkl")
    model.classify(frame.assign(dose=1000 * frame.dose))
    assert "most values of 'dose' lie far outside" in caplog.text


def test_only_the_sources_training_rows_decide_the_inputs(frame):
    def opened(own):
        own.to_csv("own.csv")
        return open_data(RunSpec(dataset="table:own.csv", dataset_options=OPTIONS, test_envs=(2,)), {})

    data = opened(frame)
    # The domains are sorted, so the first is the file's second.
    training = np.r_[40 + data.split(0, "in").indices, data.split(1, "in").indices]
    changed = frame.copy()
    changed.loc[~frame.index.isin(training), ["dose", "ward"]] = [2e4, "new"]
    other = opened(changed)
    assert other.encoding == data.encoding
    assert data.encoding.scales["dose"] == pytest.approx(
        (frame.dose[training].mean(), frame.dose[training].std(ddof=0))
    )
    # Age, dose, a flag for age's gap, two values of smokes, and ward's gap, east and west.
    x, _ = other.domains[2][4]
    assert x.tolist() == [0, 10, 1, not frame.smokes[84], frame.smokes[84], 0, 0, 0]


def test_ids_and_columns_that_give_the_label_away_bring_a_warning(frame, cli):
    assert suspect_columns(open_table("table:clean.csv", OPTIONS)[1]) == []
    stream = np.random.RandomState(1)
    suspects = {"number": stream.permutation(120), "name": [f"p{n}" for n in range(120)], "constant": 1}
    suspects |= {"grade": frame.ill * stream.randint(1, 4, 120), "days": frame.age.fillna(1).where(frame.ill == 1)}
    frame.assign(**suspects).sort_values("ill").to_csv("more.csv")
    launch = ["sweep", "launch", "--output_dir", "out", "--dry_run", "--datasets"]
    for command in (["check", "dataset"], launch):
        found = re.findall(r"the column '(\w+)' (alone gives|looks like)", cli(*command, "table:more.csv", *FLAGS).err)
        assert dict(found) == {
            "days": "alone gives",
            "grade": "alone gives",
            "name": "looks like",
            "number": "looks like",
        }


def test_a_dataframe_and_arrays_give_what_their_files_give(frame):
    run = {"steps": 3, "algorithm": "DRM"}
    dg.train_run(dataset="table:clean.csv", dataset_options=OPTIONS, output_dir="file", **run)
    dg.train_run(dataset=frame, dataset_options=OPTIONS, output_dir="frame", **run)
    assert outcome("file") == outcome("frame")
    with pytest.raises(InputError, match="holds a different run"):
        dg.train_run(dataset=frame[1:], dataset_options=OPTIONS, output_dir="frame", **run)

    arrays = {"x": frame[["dose", "age"]].to_numpy(), "y": frame.ill, "domain": frame.site}
    np.savez("own.npz", X=arrays["x"], y=frame.ill.to_numpy()[:, None], domain=frame.site.to_numpy().astype(str))
    dg.train_run(dataset="arrays:own.npz", output_dir="npz", **run)
    dg.train_run(dataset=arrays, output_dir="arrays", **run)
    assert outcome("npz") == outcome("arrays")
    model = dg.load_model("npz/model.pkl")
    assert list(model.classify(arrays["x"])["confidence"]) == list(model.classify("own.npz")["confidence"])
    assert model.classify(torch.tensor(arrays["x"])).equals(model.classify(arrays["x"]))
    with pytest.raises(InputError, match="an array of 1 columns"):
        model.classify(arrays["x"][:, :1])


def test_faulty_arrays(refused):
    good = {"x": np.zeros((4, 2)), "y": [0, 1, 0, 1], "domain": [0, 0, 1, 1]}
    faults = {"x must be numbers": {"x": np.zeros(4)}, "y has the shape (3,)": {"y": [0, 1, 0]}}
    faults |= {"astype(str)": {"y": np.array([0, "a", 0, "a"], dtype=object)}}
    for cause, fault in faults.items():
        np.savez("own.npz", **good | fault)
        assert cause in refused("check", "dataset", "arrays:own.npz")


def test_from_a_sweep_to_a_model_that_needs_nothing_else(frame, cli, refused):
    launch = ["sweep", "launch", "--datasets", "table:clean.csv", *FLAGS, "--algorithms", "DRM_Residual", *INLINE]
    launch += ["--n_hparams", 1, "--n_trials", 1, "--steps", 31, "--checkpoint_freq", 10, "--single_test_envs"]
    cli(*launch, "--output_dir", "out", "--skip_confirmation")
    assert "+t3a" in cli("sweep", "evaluate", "--output_dir", "out", "--adapters", "t3a", *INLINE).out
    cli("fit", "--from_sweep", "out", "--output", "models/m.pkl")
    saved = torch.load("models/m.pkl", weights_only=True)
    assert 0 < saved["step"] < saved["args"]["steps"] == 31 and saved["sources"] == ["NA", "Zürich", "c"]
    assert [path.name for path in Path("models").iterdir()] == ["m.pkl"]
    assert "--overwrite" in refused("fit", "--from_sweep", "out", "--output", "models/m.pkl")

    new = pd.DataFrame({"Dose": [10.0, 2990.0], "ward": ["north", None], "age": [None, 40], "smokes": True}, ["p", "q"])
    model = dg.load_model("models/m.pkl")
    found = model.classify(new)
    assert model.classes == [0, 1] and found["class"].to_dict() == {"p": 0, "q": 1}
    new.to_csv("new.csv", sep=";", decimal=",")
    result = cli("predict", "--model", "models/m.pkl", "new.csv")
    assert [(row["row"], row["confidence"]) for row in result.rows] == [
        (f"{n}", f"{c:.6f}") for n, c in enumerate(found.confidence, 2)
    ]
    assert "north of 'ward'" in result.err
    weights, _ = model.adapt(frame[:40])
    frame[:40].to_excel("site.xlsx")
    adapted = pd.read_csv(
        io.StringIO(cli("predict", "--model", "models/m.pkl", "new.csv", "--adapt_to", "site.xlsx").out)
    )
    assert adapted.iloc[0, 3:].tolist() == pytest.approx(weights.tolist(), abs=1e-5)
    with pytest.raises(InputError, match="'dose' is missing"):
        model.classify(new.drop(columns="Dose"))
    new.drop(columns="Dose").to_csv("lacking.csv")
    assert "lacking.csv" in refused("predict", "--model", "models/m.pkl", "new.csv", "--adapt_to", "lacking.csv")


def test_a_model_of_arrays_adapts_alike_to_a_tensor_and_to_batches_of_it():
    x = 50 + 10 * np.random.RandomState(0).randn(300, 2)
    np.savez("own.npz", x=x, y=x[:, 0] > 50, domain=np.where(x[:, 1] > 50, "north", "east"))
    model = dg.fit_model(dataset="arrays:own.npz", algorithm="DRM_Residual", steps=11, output="m.pkl")
    north = torch.tensor(x[x[:, 1] > 50])
    whole = model.adapt(north)
    assert model.sources == ["east", "north"] and whole.weights[1] > 0.75
    for batches in (north.split(50), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(north), 50)):
        assert model.adapt(batches).weights.tolist() == pytest.approx(whole.weights.tolist(), abs=1e-4)


def test_fit_takes_the_draw_that_validates_best_on_all_domains_and_reads_no_test_score(cli, frame):
    curves = {0.1: [(0.5, 0.9), (0.6, 0.9)], 0.2: [(0.7, 0.1), (0.6, 0.2)], 0.3: [(0.9, 0.9), (0.9, 0.9)]}
    for draw, (lr, curve) in enumerate(curves.items()):
        for domain in range(1 if lr == 0.3 else 3):
            write_run(
                [domain], curve, dataset="clean", hparams_seed=draw, extra={"hparams": {"lr": lr}, "format_version": 2}
            )
    cli("fit", "--from_sweep", "sweep", "--dataset", "table:clean.csv", *FLAGS, "--output", "m.pkl")
    saved = torch.load("m.pkl", weights_only=True)
    assert saved["model_hparams"]["lr"] == 0.2
    write_run([0], [(1.0, 1.0)], dataset="clean", dataset_digest="with a leak", extra={"format_version": 2})
    assert "on different data" in cli("fit", "--from_sweep", "sweep", "--output", "other.pkl", expect=2).err


def test_a_model_of_images_takes_files_and_pictures(pacs, cli):
    from PIL import Image

    hparams = {"backbone": "mlp", "image_size": 28, "batch_size": 2}
    model = dg.fit_model(dataset=f"folder:{pacs}", steps=2, hparams=hparams, holdout_fraction=0.4, output="m.pkl")
    files = sorted((pacs / "photo/dog").iterdir())
    found = model.classify(pacs / "photo/dog")
    assert model.classes == ["dog", "house"] and list(found.path) == list(map(str, files))
    assert list(model.classify(list(map(Image.open, files))).confidence) == list(found.confidence)
    assert model.predict(model.preprocessing(files)).softmax(1).amax(1).tolist() == pytest.approx(
        list(found.confidence)
    )


def test_drms_records_grow_in_proportion_to_the_sources():
    sizes = []
    for domains in (20, 80):
        np.savez(
            "own.npz",
            x=np.random.RandomState(0).rand(5 * domains, 2),
            y=np.arange(5 * domains) % 2,
            domain=np.arange(5 * domains) // 5,
        )
        train(f"run{domains}", dataset="arrays:own.npz", algorithm="DRM", steps=1, hparams={"batch_size": 2})
        sizes.append(Path(f"run{domains}/results.jsonl").stat().st_size)
    assert sizes[1] < 4.2 * sizes[0]
    assert "mix_weight78" in records("run80")[0]["diagnostics"]
