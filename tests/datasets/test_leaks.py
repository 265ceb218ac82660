import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import domainbed_drm as dg
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.datasets.tables.leaks import suspect_columns
from domainbed_drm.datasets.tables.own import open_table
from domainbed_drm.datasets.tables.repeats import contents_of
from domainbed_drm.datasets.ties import Ties
from domainbed_drm.training.batches.run_data import open_data
from helpers import INLINE, make_images, records, run_folders, split_domain

HEART = {"label": "disease", "domain": "hospital"}
BUDAPEST, CLEVELAND, LONG_BEACH = range(3)
LAUNCH = ["sweep", "launch", "--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1, "--steps", 2]
LAUNCH += ["--single_test_envs", "--skip_confirmation", "--output_dir", "out"]


@pytest.fixture
def heart(shared):
    return pd.read_csv(shared / "data/heart.csv")


@pytest.fixture
def copied(heart):
    """With Cleveland's rows in Budapest too, as copied.csv."""
    frame = pd.concat([heart, heart[heart.hospital == "Cleveland"].assign(hospital="Budapest")], ignore_index=True)
    frame.to_csv("copied.csv", index=False)
    return frame


def flags(**options):
    return ["--dataset_options", json.dumps(options)]


@keep_warm()
def splits_of(dataset, options=None, **run):
    spec = RunSpec(dataset=dataset, dataset_options=options or {}, **run).resolved()
    return {(split.domain, split.part): split.indices for split in open_data(spec, spec.space().values()).splits}


def members(frame, column, splits, domain="domain"):
    """The values of a column, by split."""
    by_domain = [own[column].to_numpy() for _, own in frame.groupby(domain)]
    return {key: set(by_domain[key[0]][indices]) for key, indices in splits.items()}


def are_apart(sets):
    return sum(map(len, sets)) == len(set().union(*sets))


@pytest.mark.parametrize("repeated", ["Nowhere", "Long Beach", "Cleveland|Budapest"])
def test_copies_across_domains_are_not_trained_whatever_else_repeats(copied, refused, repeated):
    repeats = copied[copied.hospital.str.fullmatch(repeated)].groupby("hospital").head(160)
    pd.concat([copied, repeats]).to_csv("own.csv", index=False)
    for command in (
        ["train", "--dataset"],
        [*LAUNCH, "--datasets"],
        ["fit", "--output", "model.pkl", "--dataset"],
        ["advise", "--output_dir", "out", "--dataset"],
        ["check", "dataset"],
    ):
        message = refused(*command, "table:own.csv", *flags(**HEART))
        assert "303 in Budapest" in message and "in Cleveland" in message and "option duplicates" in message
    assert not Path("out").exists() and not Path("model.pkl").exists()


@pytest.mark.parametrize("spell", [int, "p{}".format])
def test_new_ids_hide_no_copies_and_make_none(heart, copied, spell):
    for frame, copies in ((copied, 606), (heart, 0)):
        frame.assign(id=list(map(spell, range(len(frame))))).to_csv("own.csv", index=False)
        assert open_table("table:own.csv", HEART)[1].ties.copies.sum() == copies


def test_python_calls_refuse_copies_in_arrays():
    x = np.random.RandomState(0).randn(60, 4)
    x[59] = x[0]
    arrays = {"x": x, "y": np.arange(60) % 2, "domain": np.arange(60) // 20}
    with pytest.raises(dg.InputError, match="2 samples of data are in another domain too"):
        dg.train_run(dataset=arrays, steps=1, output_dir="run")
    dg.train_run(dataset=arrays, dataset_options={"duplicates": "keep"}, steps=1, output_dir="run")
    assert records("run")[-1]["data"]["copies"] == 2


def test_drop_leaves_the_held_out_domains_whole_and_takes_their_copies_from_the_sources(copied):
    def sizes(*test_envs):
        splits = splits_of("table:copied.csv", HEART | {"duplicates": "drop"}, test_envs=test_envs)
        return [len(splits[domain, "in"]) + len(splits[domain, "out"]) for domain in range(4)]

    assert sizes(CLEVELAND) == sizes(CLEVELAND, LONG_BEACH) == [294, 303, 200, 123]
    assert sizes(BUDAPEST, CLEVELAND) == sizes(LONG_BEACH) == [597, 303, 200, 123]
    with pytest.raises(dg.InputError, match="with Budapest held out, the source 'Cleveland' of copied keeps only 0"):
        sizes(BUDAPEST)


def test_a_launch_is_refused_whole_if_drop_would_empty_a_source(copied, refused):
    copied.replace("Budapest", "Pest").to_csv("own.csv", index=False)
    assert "with Pest held out" in refused(*LAUNCH, "--datasets", "table:own.csv", *flags(**HEART, duplicates="drop"))
    assert not Path("out").exists()


@pytest.mark.parametrize("duplicates", ["drop", "keep"])
def test_copies_among_the_sources_are_all_trained_on_or_all_validated_on(copied, duplicates):
    copied["row"] = pd.util.hash_pandas_object(copied.drop(columns="hospital"), index=False)
    for trial in range(3):
        splits = splits_of("table:copied.csv", HEART | {"duplicates": duplicates}, test_envs=(3,), trial_seed=trial)
        rows = members(copied, "row", splits, "hospital")
        assert are_apart([set().union(*(rows[domain, part] for domain in range(3))) for part in ("in", "out")])
        assert [len(splits[domain, "out"]) for domain in range(3)] == [119, 60, 40]


def test_keep_is_recorded_and_gives_rows_of_its_own(copied, cli):
    launch = [*LAUNCH, *INLINE, "--test_envs", CLEVELAND, "--datasets", "table:copied.csv"]
    cli(*launch, *flags(**HEART, duplicates="keep"))
    table = cli(*launch, *flags(**HEART, duplicates="drop")).out
    assert "duplicates_keep" in table and "duplicates_drop" in table
    assert {records(run)[-1]["data"].get("copies") for run in run_folders()} == {606, None}


def rows_of_few_categories():
    stream = np.random.RandomState(0)
    for rows, columns, levels in [(600, 3, 3), (600, 6, 5), (120, 10, 2), (5000, 8, 6)]:
        x = stream.randint(levels, size=(rows, columns))
        yield from (x, np.eye(levels)[x].reshape(rows, -1), np.c_[x, x + 0.5])
    yield stream.randint(100, size=(900, 1))
    yield stream.rand(5000, 60) < 0.03
    yield np.round(stream.randn(3000, 1) + 0.6 * stream.randn(3000, 20)).clip(-2, 2)  # answers to a questionnaire


def test_rows_that_match_by_chance_are_neither_copies_nor_repeats():
    for x in rows_of_few_categories():
        domains = np.arange(len(x)) % 3
        assert pd.DataFrame(x).duplicated().any()
        assert (contents_of(list(x.T.astype(float)), domains) == -1).all(), x.shape


def test_a_copied_domain_of_few_categories_is_found():
    x, domains = np.random.RandomState(0).randint(5, size=(900, 6)).astype(float), np.arange(900) % 3
    x, domains = np.r_[x, x[::3]], np.r_[domains, domains[::3] + 1]
    assert Ties(domains, contents_of(list(x.T), domains)).copies[900:].all()


def test_a_copied_sentence_is_a_copy_and_a_stock_phrase_is_none():
    texts = [f"Order {number}: the item broke on its first day." for number in range(90)] + ["Great!"] * 9
    domains = np.arange(99) % 3
    assert (contents_of([pd.Categorical(texts)], domains) == -1).all()
    texts[1] = texts[0]
    assert np.flatnonzero(Ties(domains, contents_of([pd.Categorical(texts)], domains)).copies).tolist() == [0, 1]


def test_data_without_ties_keeps_domainbeds_splits_and_its_id(inputs):
    dataset = f"table:{inputs}/plain.csv"
    assert "corrections" not in RunSpec(dataset=dataset).resolved().args()
    for options in ({}, {"duplicates": "drop"}):
        for (domain, part), indices in splits_of(dataset, options, trial_seed=2, uda_holdout_fraction=0.3).items():
            assert indices.tolist() == split_domain(40, domain, 2, 0.2, domain == 0, 0.3)[part].tolist()


def test_exact_repeats_stay_on_one_side(heart, inputs):
    assert RunSpec(dataset=f"table:{inputs}/visits.csv").info.corrections == ()
    frame = pd.concat([heart, heart[::2], *[heart[:1]] * 100], ignore_index=True)
    frame.to_csv("own.csv", index=False)
    frame["row"] = pd.util.hash_pandas_object(frame, index=False)
    for trial in range(3):
        splits = splits_of("table:own.csv", HEART, trial_seed=trial, uda_holdout_fraction=0.2)
        assert are_apart(members(frame, "row", splits, "hospital").values())
        assert [len(splits[domain, "out"]) for domain in range(4)] == list(frame.groupby("hospital").size() // 5)
    assert "repeats_together" in RunSpec(dataset="table:own.csv", dataset_options=HEART).args()["corrections"]


def test_a_subjects_rows_stay_on_one_side_of_every_cut(inputs):
    visits, dataset = pd.read_csv(inputs / "visits.csv"), f"table:{inputs}/visits.csv"
    seen = set()
    for trial in range(3):
        splits = splits_of(dataset, {"subject": "person"}, trial_seed=trial, uda_holdout_fraction=0.25)
        people = members(visits, "person", splits)
        assert are_apart(people.values()) and sum(map(len, splits.values())) == 1200
        assert [len(people[0, part]) for part in ("in", "out", "uda")] == [30, 10, 10]
        seen.add(frozenset(people[1, "out"]))
    assert len(seen) == 3


def test_with_subjects_validation_is_as_poor_as_the_test(inputs):
    def validation(**options):
        folder = next(iter(options))
        run = {"steps": 151, "checkpoint_freq": 150, "output_dir": folder}
        dg.train_run(dataset=f"table:{inputs}/visits.csv", dataset_options=options, **run)
        return np.mean([records(folder)[-1][f"env{domain}_out_acc"] for domain in (1, 2)])

    assert validation(ignore="person") > 0.9 and validation(subject="person") < 0.75


def test_the_subjects_enter_the_id(inputs):
    pd.read_csv(inputs / "visits.csv").eval("family = person % 75").to_csv("own.csv", index=False)
    choices = [{"ignore": ["person", "family"]}, {"subject": "person", "ignore": "family"}]
    choices += [{"subject": "family", "ignore": "person"}, choices[1] | {"duplicates": "drop"}]
    assert len({run_id(RunSpec(dataset="table:own.csv", dataset_options=own).args()) for own in choices}) == 4


def test_a_subject_in_two_domains_is_a_copy(inputs, refused):
    visits = pd.read_csv(inputs / "visits.csv")
    visits.loc[:2, "domain"] = "north"
    visits.to_csv("own.csv", index=False)
    assert "(5 in east, 3 in north)" in refused("train", "--dataset", "table:own.csv", *flags(subject="person"))
    people = members(visits, "person", splits_of("table:own.csv", {"subject": "person", "duplicates": "drop"}))
    assert are_apart(people.values()) and sum(map(len, people.values())) == 150


@pytest.mark.parametrize("spell", [lambda person: person, lambda person: "p" + person.astype(str)])
def test_a_column_that_looks_like_a_subject_is_pointed_out(inputs, cli, spell):
    visits = pd.read_csv(inputs / "visits.csv")
    visits.assign(who=spell(visits.pop("person"))).to_csv("own.csv", index=False)
    for options in ({}, {"ignore": "who"}):
        assert "'who' looks like a subject" in cli("check", "dataset", "table:own.csv", *flags(**options)).err
    assert "looks like" not in cli("check", "dataset", "table:own.csv", *flags(subject="who")).err


GIVEAWAYS = {
    "as it is": lambda t, stream: t.subtype,
    "as text": lambda t, stream: t.subtype.map({0: "none", 1: "mild", 2: "grave"}),
    "mostly gaps": lambda t, stream: t.subtype.where(stream.rand(600) < 0.15),
    "gaps as a word": lambda t, stream: t.subtype.map({0: "well", 1: "mild", 2: "grave"}).fillna("not asked"),
    "gaps as a number": lambda t, stream: t.subtype.fillna(9),
    "a score": lambda t, stream: (t.label + stream.rand(600)).where(t.subtype.notna()),
    "many codes": lambda t, stream: (2 * stream.randint(40, size=600) + t.label).where(t.subtype.notna()),
    "filled for some of the ill": lambda t, stream: t.b.where((t.label == 1) & (stream.rand(600) < 0.3)),
    "gaps in most of the ill": lambda t, stream: t.b.mask((t.label == 1) & (stream.rand(600) < 0.7)),
}


@pytest.mark.parametrize("kind", GIVEAWAYS)
def test_a_column_that_gives_the_label_away_despite_its_gaps_is_named(inputs, kind):
    frame = pd.read_csv(inputs / "leak_with_gaps.csv")
    frame.assign(subtype=GIVEAWAYS[kind](frame, np.random.RandomState(0))).to_csv("own.csv", index=False)
    (found,) = suspect_columns(open_table("table:own.csv")[1])
    assert "'subtype' alone gives the label away" in found


def test_honest_tables_bring_no_suspicion(shared, inputs):
    assert suspect_columns(open_table(f"table:{shared}/data/heart.csv", HEART)[1]) == []
    for name in ("plain", "rare_outcome"):
        assert suspect_columns(open_table(f"table:{inputs}/{name}.csv")[1]) == []


def test_check_and_launch_name_every_domain_that_is_too_small(inputs, refused, cli):
    frame = pd.read_csv(inputs / "tiny_domain.csv")
    more = frame[:14].assign(a=frame.a + 9, domain=[f"district {number // 2}" for number in range(14)])
    pd.concat([frame, more]).to_csv("own.csv", index=False)
    message = refused("check", "dataset", "table:own.csv")
    assert message == refused(*LAUNCH, "--datasets", "table:own.csv")
    assert "'west' (3 samples)" in message and all(f"'district {n}' (2 samples)" in message for n in range(7))
    cli("check", "dataset", "table:own.csv", "--holdout_fraction", 0.5)


@pytest.mark.parametrize("dataset", ["folder:data", "manifest:lists", "manifest:list.csv"])
def test_copied_and_repeated_images(refused, dataset):
    rows = make_images("data", "abc", count=5)
    for path, domain in (("b/cat/copy.png", "b"), *((f"c/cat/repeat{n}.png", "c") for n in range(2))):
        shutil.copyfile("data/a/cat/0.png" if domain == "b" else "data/c/cat/0.png", f"data/{path}")
        rows.append((path, "cat", domain))
    frame = pd.DataFrame(rows, columns=["path", "label", "domain"]).assign(path=lambda own: "data/" + own.path)
    frame.to_csv("list.csv", index=False)
    Path("lists").mkdir()
    for domain, own in frame.groupby("domain"):
        own[["path", "label"]].to_csv(f"lists/{domain}.txt", sep=" ", header=False, index=False)

    message = refused("train", "--dataset", dataset)
    assert "data/a/cat/0.png and" in message and "data/b/cat/copy.png" in message
    for trial in range(8):
        splits = splits_of(dataset, {"duplicates": "drop"}, trial_seed=trial, holdout_fraction=0.4)
        assert sorted([*splits[1, "in"], *splits[1, "out"]]) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
        assert len({0, 5, 6} & set(splits[2, "in"])) in (0, 3)


def test_a_benchmark_keeps_its_copies_and_its_splits(pacs):
    image = next((pacs / "cartoon/dog").iterdir())
    for folder in ("cartoon/house", "sketch/dog"):
        shutil.copyfile(image, pacs / folder / "copy.jpg")
    for (domain, part), indices in splits_of("PACS", data_dir="data").items():
        assert indices.tolist() == split_domain([6, 7, 6, 7][domain], domain, 0, 0.2, False)[part].tolist()


def test_evaluate_uses_the_splits_that_a_run_had(inputs, cli, refused, monkeypatch):
    plain = pd.read_csv(inputs / "plain.csv")
    pd.concat([plain, plain[:60]]).to_csv("own.csv", index=False)
    evaluate = ["sweep", "evaluate", *INLINE, "--output_dir", "out", "--adapters", "t3a", "--selection", "oracle"]
    with monkeypatch.context() as as_released:
        as_released.setattr(Ties, "corrections", ())
        cli(*LAUNCH, *INLINE, "--test_envs", 0, "--datasets", "table:own.csv")
    used = []
    with monkeypatch.context() as watched:
        watched.setattr("domainbed_drm.training.batches.splits._choose_sides", lambda *given: used.append(given))
        assert "ERM+t3a" in cli(*evaluate).out
    assert not used

    shutil.rmtree("out")
    visits = pd.read_csv(inputs / "visits.csv")
    visits.to_csv("own.csv", index=False)
    cli(*LAUNCH, *INLINE, "--test_envs", 0, "--datasets", "table:own.csv", *flags(subject="person"))
    visits.eval("person = person % 75").to_csv("own.csv", index=False)
    assert "no longer those that" in refused(*evaluate)
