"""What a table's model keeps, what it leaves out, and how it reads new rows."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.tables.own import open_table
from helpers import ROOT


@pytest.fixture
def plain(inputs):
    return pd.read_csv(inputs / "plain.csv")


def fitted(dataset, hparams=None, **options):
    dataset = f"table:{dataset}" if isinstance(dataset, str | Path) else dataset
    given = {"dataset_options": options, "hparams": hparams, "steps": 2}
    return dg.fit_model(dataset=dataset, output="m.pkl", overwrite=True, **given)


def test_a_row_has_one_answer_however_it_comes(inputs):
    file = inputs / "german.csv"
    model = fitted(file)
    expected = model.preprocessing(file)
    texts = pd.read_csv(file, sep=";", dtype=str)
    numbers = pd.read_csv(file, sep=";", decimal=",", thousands=".")
    numbers.to_csv("english.csv")
    for given in (texts, texts[["a"]].assign(b=numbers.b), numbers, "english.csv"):
        assert torch.equal(model.preprocessing(given), expected)
    for row in range(8):
        texts[row : row + 1].to_csv("one.csv")
        numbers[row : row + 1].to_csv("other.csv")
        for given in (texts[row : row + 1], "one.csv", "other.csv"):
            assert torch.equal(model.preprocessing(given)[0], expected[row])
    with pytest.raises(InputError, match="would misread it"):
        model.classify(texts[:2].assign(a=["1.234", "0.5"]))


def test_what_pandas_makes_of_a_file_gets_the_files_answer(plain, caplog):
    cells = {"code": ["01", "02", "03", "04"], "pain": ["None", "Mild"], "gene": ["AA", "Aa", "aa"]}
    cells |= {"day": ["13/01/2020", "01/02/2020"], "B": [1, 2, 4]}
    plain.assign(**{name: np.resize(own, 120) for name, own in cells.items()}).to_csv("t.csv", index=False)
    model = fitted("t.csv", categorical="code")
    expected, frame = model.preprocessing("t.csv"), pd.read_csv("t.csv")
    assert expected.shape == (120, 13) and (expected[:, 4:].sum(dim=1) == 3).all()
    assert torch.equal(model.preprocessing(frame), expected)
    assert torch.equal(model.preprocessing(frame[1:2]), expected[1:2])
    assert torch.equal(model.preprocessing(frame.assign(day=pd.to_datetime(frame.day, dayfirst=True))), expected)
    assert "didn't learn" not in caplog.text
    with pytest.raises(InputError, match="is missing"):
        model.classify(frame.drop(columns="B"))


@pytest.mark.parametrize("classes", [[0.5, 1.0], ["0", "1"], [False, True], [1, 2]])
def test_classes_come_back_as_they_were_given(plain, classes):
    frame = plain.assign(label=np.array(classes)[plain.label])
    model = fitted(frame)
    assert repr(model.classes) == repr(classes) and model.classify(frame)["class"].dtype == frame.label.dtype


def test_a_files_classes_are_printed_as_it_has_them(plain, cli):
    plain.assign(label=0.5 + plain.label / 2).to_csv("t.csv", header=False, index=False)
    assert fitted("t.csv", columns=list(plain)).classes == [0.5, 1.0]
    rows = cli("predict", "--model", "m.pkl", "t.csv").rows
    assert len(rows) == 120 and {row["class"] for row in rows} <= {"0.5", "1.0"}


def test_an_index_is_no_input_and_a_list_is_so_many(inputs):
    frame = pd.read_parquet(inputs / "list_column.parquet").assign(mrn=range(120)).set_index(["mrn", "domain"])
    model = fitted(frame)
    assert model.preprocessing(frame).shape == (120, 3) and model.classify(frame).index.equals(frame.index)


def test_a_model_of_format_2_predicts_as_it_did():
    stored = ROOT / "tests/stored/2/table_model"
    Path("m.pkl").write_bytes(gzip.decompress((stored / "model.pkl.gz").read_bytes()))
    found = dg.load_model("m.pkl").classify(stored / "rows.csv")
    expected = pd.read_csv(stored / "predicted.csv", index_col="row")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_index_type=False, atol=1e-5)


def test_no_ignored_cell_and_no_rare_name_is_written(plain):
    ids = {name: [f"{name}-secret{row}" for row in range(120)] for name in ("ssn", "name")}
    ids["name"][:3] = ["name-secret"] * 3
    frame = plain.assign(**ids, town=["town-secret"] * 2 + ["Rome", "Oslo"] * 59)
    frame["who"] = [f"who-secret{row % 12}" for row in range(120)]
    options = {"ignore": "ssn", "subject": "who"}
    Path("r.toml").write_text('algorithms = ["ERM"]\nn_hparams = 1\n[dataset_options]\nignore = "ssn"')
    dg.run_sweep(recipe="r.toml", datasets=[frame], output_dir="out", dry_run=True)
    assert os.listdir() == ["r.toml"]

    dg.train_run(dataset=frame, dataset_options=options, steps=1, output_dir="out")
    (copy,) = Path("out/.data").glob("*/*")
    assert "ssn" not in pd.read_parquet(copy) and b"ssn-secret" not in copy.read_bytes()
    assert not copy.stat().st_mode & 0o077
    assert "no_rare_categories" in open_table(f"table:{copy}", options)[0].corrections
    assert b"secret" not in Path("out/model.pkl").read_bytes()
    model = dg.load_model("out/model.pkl")
    assert model.preprocessing.encoding.categories == {"town": ["oslo", "rome"]}
    assert list(model.classify(frame)) == ["ssn", "who", "class", "confidence"]


def test_arrays_have_subjects_and_a_dry_run_of_them_writes_nothing(plain):
    arrays = {"x": plain[["a", "b"]], "y": plain.label, "domain": plain.domain.to_numpy(str)}
    dg.run_sweep(datasets=[arrays], algorithms=["ERM"], n_hparams=1, output_dir="out", dry_run=True)
    assert not os.listdir()
    np.savez("own.npz", **arrays, subject=np.arange(120) % 6, person=np.resize([7, np.nan, 8], 120))
    assert list(open_table("arrays:own.npz")[1].subjects[4:8]) == [4, 5, 0, 1]
    assert list(open_table("arrays:own.npz", {"subject": "person"})[1].subjects[:3]) == [0, -1, 1]


def test_an_array_that_looks_like_a_subject_is_pointed_out_and_not_written(plain, caplog):
    arrays = {"x": plain[["a", "b"]], "y": plain.label, "domain": plain.domain.to_numpy(str)}
    np.savez("own.npz", **arrays, patient_ids=range(120))
    open_table("arrays:own.npz")
    dg.train_run(dataset=arrays | {"subjects": range(120)}, steps=1, output_dir="out")
    assert "'patient_ids' looks like a subject" in caplog.text and "'subjects' looks like a subject" in caplog.text
    assert list(np.load(next(Path("out/.data").glob("*/*")))) == list(arrays)


def test_a_number_that_may_be_either_of_two_codes_is_refused(plain):
    plain.assign(code=["1.1", "1.10"] * 60).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"may be 1\.1 or 1\.10"):
        fitted("t.csv", categorical="code").classify(pd.read_csv("t.csv"))


def test_predict_takes_the_selected_model_of_a_runs_folder(inputs, cli):
    file = inputs / "plain.csv"
    run = {"algorithm": "DRM_Residual", "steps": 3, "checkpoint_freq": 1, "save_model_every_checkpoint": True}
    dg.train_run(dataset=f"table:{file}", output_dir="run", **run)
    Path("run/model_step0.pkl").replace("run/model_best.pkl")
    Path("run/model_step1.pkl").replace("run/model_best+mix.pkl")
    names = ["model_best.pkl", "model_best+mix.pkl", "model.pkl"]
    for place, flags in enumerate([[], ["--adapt_to", file]]):
        of_folder, *of_files = (cli("predict", "--model", Path("run", own), file, *flags).out for own in ["", *names])
        assert [own == of_folder for own in of_files] == [name == names[place] for name in names]


def test_series(inputs):
    x = np.load(inputs / "series.npz")["x"]
    model = dg.fit_model(dataset=f"arrays:{inputs / 'series.npz'}", steps=2, output="m.pkl")
    found = model.classify(x)
    assert model.classes == [0, 1] and model.preprocessing(x).shape == (120, 3, 64)
    assert list(model.classify(inputs / "series.npz").confidence) == list(found.confidence)
    assert model.classify(torch.tensor(x[5:6])).confidence.item() == pytest.approx(found.confidence.iloc[5])


def test_free_text_is_embedded_beside_other_columns(plain, cli, caplog):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=7, max_position_embeddings=12, **sizes)).save_pretrained("tiny")
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("tiny")
    hparams = {"backbone": "hf/own/tiny", "backbone_weights": "tiny"}
    frame = plain.assign(review=[None, "good " * 20, *np.where(plain.label, "good", "bad")[2:]])

    model = fitted(frame, hparams, text="review")
    assert "cut 1 of 4 texts short at 12 tokens" in caplog.text
    assert model.preprocessing(frame).shape == (120, 10)
    frame.to_csv("t.csv")
    result = cli("predict", "--model", "m.pkl", "t.csv")
    assert "cut 1 of 4 texts short" in result.err
    assert [float(row["confidence"]) for row in result.rows] == pytest.approx(
        list(model.classify(frame).confidence), abs=1e-5
    )
    model = fitted(frame, hparams, text="review", ignore=["a", "b"])
    expected = model.preprocessing(frame.assign(review=["good", "bad"] * 60))
    torch.testing.assert_close(model.preprocessing(["good", "bad"]), expected[:2], atol=1e-3, rtol=0)
    assert len(model.classify("good")) == len(model.classify("bad export to .csv")) == 1
    assert "takes one table" in cli("predict", "--model", "m.pkl", "t.csv", "t.csv", expect=2).err  # they are no texts
