import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.drm.selectors import CentroidSelector, Selector
from domainbed_drm.core.plugins import loading as plugins
from domainbed_drm.core.registry import ADAPTERS
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.sweep.finished.evaluate import Evaluate
from domainbed_drm.training.batches.run_data import open_data
from domainbed_drm.training.evaluation.ensembles import restricted_members
from helpers import INLINE, ROOT, records, train, weights

pytestmark = pytest.mark.usefixtures("few_digits")
EVALUATE = ["sweep", "evaluate", "--output_dir", "out"]
RUN = {"dataset": "ColoredDigits", "steps": 13, "checkpoint_freq": 4, "test_envs": (1,)}


def draws(count=3, **options):
    Path("out").mkdir(exist_ok=True)
    hparams = {"backbone": "mlp", "batch_size": 16} | options.pop("hparams", {})
    for draw in range(count):
        train(f"out/{draw}", **RUN | options, hparams=hparams, hparams_seed=draw, seed=draw)


def cells(source="out", **options):
    table = dg.load_results(source).table(**options)
    return {(row.selection, row.variant): row.mean for row in table.itertuples()}


def winner(rule="training_domain"):
    row = dg.load_results("out").table("hparams", rule).query("variant == ''").iloc[0]
    return f"out/{row.draw}", row.step


def split(domain, part, **options):
    spec = RunSpec(**RUN, **options)
    torch.manual_seed(spec.start_seed)
    data = open_data(spec, {})
    return data.domains[domain][data.split(domain, part).indices]


def accuracy(logits, y):
    return 100 * (logits.argmax(dim=1) == y).double().mean().item()


def files():
    return {file: file.read_bytes() for file in Path("out").glob("[0-9]/*")}


def test_an_adapter_gets_the_scores_that_training_would_have_given_the_selected_models(cli):
    draws()
    before, untouched = cells(), files()
    cli(*EVALUATE, *INLINE, "--adapters", "t3a")
    after = cells()
    assert files() == untouched and after.items() > before.items()
    for rule in ("training_domain", "oracle"):
        folder, step = winner(rule)
        draw = int(folder[-1])
        hparams = {"backbone": "mlp", "batch_size": 16}
        train(rule, **RUN, hparams=hparams, hparams_seed=draw, seed=draw, adapters=("t3a",))
        (record,) = [record for record in records(rule) if record["step"] == step]
        assert after[rule, "t3a"] == 100 * record["variants"]["t3a"]["env1_in_acc"]

    assert "About to run" not in cli(*EVALUATE, *INLINE, "--adapters", "t3a").err
    assert "The jobs of sweep evaluate" in cli("sweep", "status", "--output_dir", "out").out
    cli("collect_results", "--input_dir", "out", "--pack", "all.pack", "--report", "report.html", "--metric", "nll")
    assert cells("all.pack") == after and cells("all.pack", metric="ece").keys() == after.keys()
    for table in ("benchmark", "summary", "train_test", "compare", "hparams"):
        assert "ERM+t3a *" in cli("collect_results", "--input_dir", "all.pack", "--table", table).out
    cli(*EVALUATE, *INLINE, "--adapters", "t3a", "--hparams", '{"t3a_supports": 1}')
    assert ("oracle", "t3a [t3a_supports=1]") in cells()
    values = dg.load_results("out").table("hparams", "oracle").query("variant == 't3a'").hparams.item()
    assert values["t3a_supports"] == record["chosen_by_validation"]["t3a"]["t3a_supports"]


def test_a_head_for_the_target_is_scored_on_the_model_that_mix_selects(cli):
    heads = ("recentre", "target_head")
    options = {"algorithm": "DRM", "test_envs": (2,), "hparams": {"lr": 0.01, "drm_selectors": ["pem"]}}
    draws(2, **options, adapters=heads, target_labels=(8,))
    Path("out").rename("launched")
    draws(2, **options)
    chosen = dg.load_results("out").table("hparams", "training_domain").set_index("variant")[["draw", "step"]]
    assert tuple(chosen.loc["mix"]) != tuple(chosen.loc[""])

    cli("sweep", "trim", "--output_dir", "out", "--skip_confirmation")
    messages = cli(*EVALUATE, *INLINE, "--adapters", *heads, "--target_labels", 8).err
    assert "weren't kept" not in messages
    assert cells(selection="training_domain") == cells("launched", selection="training_domain")
    table = dg.load_results("out").table("hparams").set_index(["selection", "variant"])[["draw", "step"]]
    for rule in ("training_domain", "oracle"):
        assert tuple(table.loc[rule, "target_head@8"]) == tuple(table.loc[rule, "mix"])
    jobs = [records(folder.parent)[0]["variants"] for folder in Path("out/evaluations").glob("*/done")]
    assert all(scored.keys() == {*heads, "target_head@8"} for scored in jobs)


def test_ensembles_are_those_of_the_draws_best_models(cli):
    draws(shared_start=True, hooks=("sma",), hparams={"sma_start": 2})
    cli(*EVALUATE, *INLINE, "--ensembles", "eoa", "diwa", "diwa-restricted")
    found, (x, y) = cells(), split(1, "in", shared_start=True)
    for name, file in (("eoa", "model_best.pkl"), ("sma+eoa", "model_best+sma.pkl")):
        logits = sum(dg.load_model(f"out/{draw}/{file}").predict(x) for draw in range(3))
        assert found["training_domain", name] == pytest.approx(accuracy(logits, y))
    average, states = dg.load_model("out/0/model.pkl"), [weights(f"out/{d}", "model_best.pkl") for d in range(3)]
    average.load_state_dict({name: sum(state[name] for state in states) / 3 for name in states[0]})
    assert found["training_domain", "diwa"] == pytest.approx(accuracy(average.predict(x), y))
    assert ("training_domain", "diwa-restricted") in found and ("oracle", "eoa") not in found

    assert not [key for key in cells(select_by="nll") if key[1] not in ("", "sma")]
    cli("sweep", "trim", "--output_dir", "out", "--skip_confirmation")
    assert "About to run" not in cli(*EVALUATE, *INLINE, "--ensembles", "eoa").err and cells() == found

    # A further draw outdates them, even if it isn't selected.
    hparams = {"backbone": "mlp", "batch_size": 16, "sma_start": 2}
    train("out/3", **RUN, hparams=hparams, hparams_seed=3, shared_start=True, hooks=("sma",))
    assert ("training_domain", "eoa") not in cells()


def test_a_shared_start_is_shared_by_draws_and_not_by_trials():
    for name, options in {"a": {}, "b": {"seed": 1, "hparams_seed": 1}, "c": {"trial_seed": 1}}.items():
        train(name, steps=1, shared_start=True, hparams={"backbone": "mlp", "lr": 1e-30}, **options)
    a, b, c = (weights(name)["classifier.weight"] for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_restricted_diwa_keeps_what_doesnt_lower_validation():
    members = [torch.nn.Linear(1, 1, bias=False) for _ in range(4)]
    for member, weight in zip(members, (5, -2, 1, 9), strict=True):
        torch.nn.init.constant_(member.weight, weight)
    kept = restricted_members(members, lambda model: -abs(model.weight.item()))
    assert [member.weight.item() for member in kept] == [1, -2]  # their mean is −0.5, and 5 would make it 4/3


def test_runs_without_a_shared_start_are_not_averaged(refused):
    draws(2)
    assert "launch the sweep with --shared_start" in refused(*EVALUATE, "--ensembles", "diwa")
    assert "each other's test samples" in refused(*EVALUATE, "--ensembles", "eoa")
    dg.register_adapter("mine")(type("Mine", (dg.Adapter,), {"HPARAMS": {"lr": dg.Hparam(1, candidates=(1, 2))}}))
    assert "declares lr, which this run has already" in refused(*EVALUATE, "--adapters", "mine")
    assert "has none" in refused(*EVALUATE, "--adapters", "tent")
    assert "unknown algorithm of this sweep 'DRM'" in refused(*EVALUATE, "--algorithms", "DRM")
    assert "unknown flag '--steps'" in refused(*EVALUATE, "--steps", 5)
    assert not Path("out/evaluations").exists()


def test_new_selectors_and_metrics_match_those_of_a_run_that_had_them(cli, refused):
    draws(1, algorithm="DRM", hooks=("sma",))

    @dg.register_selector("city")
    class CityBlock(CentroidSelector):
        def forward(self, features, head_logits):
            return (self.layout.by_head(features) - self.head_centroids()).abs().sum(dim=2)

    @dg.register_metric("confidence")
    class Confidence(dg.Metric):
        def compute(self, predictions):
            return predictions.probabilities.max(axis=1).mean()

    cli(*EVALUATE, *INLINE)
    train("fresh", **RUN, algorithm="DRM", hooks=("sma",), hparams={"backbone": "mlp", "batch_size": 16})
    for metric in ("accuracy", "confidence"):
        ours, theirs = (cells(source, metric=metric, selection="oracle") for source in ("out", "fresh"))
        assert {("oracle", "city-batch"), ("oracle", "sma")} < ours.keys()
        assert all(ours[key] == value for key, value in theirs.items() if not key[1].startswith("auto"))

    dg.register_selector("late")(type("Late", (Selector,), {"observe": lambda self, features: None}))
    assert "only training again" in refused(*EVALUATE, *INLINE)


def test_trim_keeps_what_the_tables_select_and_evaluation_needs(cli, refused):
    draws(4, save_model_every_checkpoint=True)
    before, everything = cells(), files()
    assert "--skip_confirmation" in cli("sweep", "trim", "--output_dir", "out", expect=2).err
    listed = cli("sweep", "trim", "--output_dir", "out", "--dry_run").out.splitlines()
    assert files() == everything
    cli("sweep", "trim", "--output_dir", "out", "--skip_confirmation")
    assert {Path(line.split()[0]) for line in listed} == everything.keys() - files().keys()
    kept = {(str(file.parent), torch.load(file)["step"]) for file in Path("out").glob("*/*.pkl")}
    assert kept == {winner(), winner("oracle")} and cells() == before

    assert "weren't kept" not in cli(*EVALUATE, *INLINE, "--adapters", "t3a").err
    assert "They were trimmed" in refused(*EVALUATE, "--ensembles", "eoa")


def test_the_kept_model_scores_what_the_table_says():
    draws(1, hparams={"lr": 0.05})
    (folder, step), (x, y) = winner(), split(1, "in")
    assert step != 12
    assert accuracy(dg.load_model(f"{folder}/model_best.pkl").predict(x), y) == pytest.approx(
        cells()["training_domain", ""]
    )


def test_an_older_sweep_says_what_can_be_scored(cli, refused):
    draws(1, hparams={"lr": 0.05}, save_best_model=False)
    file = Path("out/0/results.jsonl")
    expected = cells(metric="macro_f1", selection="oracle")
    old = [{k: v for k, v in record.items() if k != "metrics"} | {"format_version": 1} for record in records("out/0")]
    file.write_text("".join(json.dumps(record) + "\n" for record in old))
    assert cells(metric="macro_f1") == {}

    messages = cli(*EVALUATE, *INLINE, "--adapters", "t3a").err
    assert "Of the 1 model that training_domain selects, 1 weren't kept. It needs model_best.pkl" in messages
    assert cells(metric="macro_f1").items() > expected.items() and ("training_domain", "t3a") not in cells()
    assert "ERM+t3a (1)" in cli("collect_results", "--input_dir", "out", "--selection", "training_domain").out
    assert "nothing can be scored" in refused(*EVALUATE, "--adapters", "t3a", "--selection", "training_domain")


def test_a_run_that_was_made_again_loses_its_evaluations(cli):
    draws(1)
    cli(*EVALUATE, *INLINE, "--adapters", "t3a")
    file = Path("out/0/results.jsonl")
    file.write_text("".join(json.dumps(record | {"loss": 9.0}) + "\n" for record in records("out/0")))
    assert ("oracle", "t3a") not in cells()
    cli(*EVALUATE, *INLINE, "--adapters", "t3a")
    assert ("oracle", "t3a") in cells()


def test_trim_spares_a_run_that_leave_one_out_may_yet_select(cli):
    draws(2, save_model_every_checkpoint=True)
    for pair in ((0, 1), (1, 2)):
        train(f"out/pair{pair[0]}", **RUN | {"test_envs": pair}, hparams={"backbone": "mlp", "batch_size": 16})
    listed = cli("sweep", "trim", "--output_dir", "out", "--dry_run").out
    assert "out/0/" in listed and "out/1/" not in listed


def test_a_class_reaches_the_workers():
    @dg.register_backbone("flat")
    class Flat(torch.nn.Flatten):
        def __init__(self, input_shape):
            super().__init__()

    draws(1, dataset="Debug28", hparams={"backbone": "flat"})

    class Opposite(dg.Adapter):
        def predict(self, x):
            return -self.model.predict(x)

    found = dg.evaluate_sweep("out", adapters=[Opposite], workers=1).table(selection="oracle")
    assert found["mean"].sum() == pytest.approx(100) and list(found.variant) == ["", "Opposite"]


def test_a_stopped_evaluation_goes_on(cli):
    draws(1, hparams={"lr": 0.05})
    cli(*EVALUATE, *INLINE, "--adapters", "t3a")
    first, _ = Path("out/evaluations").glob("*/done")
    first.unlink()
    assert len(cells()) == 3
    assert "About to run 1 job," in cli(*EVALUATE, *INLINE, "--adapters", "t3a").err and len(cells()) == 4


def test_the_guide_leads_to_a_row_and_an_edit_to_another(cli, monkeypatch):
    page = (ROOT / "docs/hooks-and-adapters.md").read_text("utf-8")
    code, commands = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "sh"))
    assert len((code + commands).splitlines()) < 30
    Path("balanced.py").write_text(code)
    launch, check, evaluate, collect = (shlex.split(line) for line in commands.replace("\\\n", " ").splitlines())
    cli("sweep", *launch[3:], *INLINE, "--steps", 5, "--n_trials", 1, "--test_envs", 0)
    cli(*check[3:])
    assert re.search(r"^ERM\+balanced \* +\d", cli("sweep", *evaluate[3:], *INLINE).out, re.M)
    assert "ERM+balanced" in cli("collect_results", *collect[3:]).out

    shutil.move("balanced.py", "edited.py")
    Path("edited.py").write_text(code + "\nEDITED = True")
    ADAPTERS.remove("balanced")
    monkeypatch.setattr(plugins, "_loaded", {})
    table = cli("sweep", *[word.replace("balanced.py", "edited.py") for word in evaluate[3:]], *INLINE).out
    assert len(set(re.findall(r"ERM\+balanced \[version (\w+)\]", table))) == 2


def test_changed_code_is_not_taken_for_an_adapters_gain(cli):
    mine = dg.register_algorithm(type("Mine", (ERM,), {}))
    draws(1, algorithm="Mine")
    mine.predict = lambda self, x: -self.network(x)
    assert "the code of Mine on ColoredDigits has changed" in cli(*EVALUATE, *INLINE, "--adapters", "t3a", expect=2).err
    assert ("oracle", "t3a") not in cells()


def test_workers_know_a_plugin_that_an_earlier_call_has_loaded():
    plugin = str(ROOT / "algorithms/centring_adapter.py")
    plugins.load_plugins([plugin])
    draws(1)
    assert {job.spec.plugin for job in Evaluate({"output_dir": "out", "adapters": "centred"}).jobs} == {(plugin,)}
