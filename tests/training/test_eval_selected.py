"""`--eval selected` scores the test split late and seldom, and must still find what `needed` finds."""

from collections import Counter
from pathlib import Path

import pytest

from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.best_step import best_steps, source_validation
from domainbed_drm.core.registry import ADAPTERS, HOOKS
from domainbed_drm.training.evaluation import evaluator
from domainbed_drm.training.evaluation.split_reader import SplitReader
from domainbed_drm.training.recorder import Recorder
from helpers import ON_ANY_BACKBONE, StopAt, in_pieces, outcome, records, train

pytestmark = pytest.mark.usefixtures("few_digits")
# With such a rate, the validation accuracy goes up and down.
RESTLESS = {"backbone": "mlp", "lr": 0.03, "batch_size": 8}
RUN = {"dataset": "ColoredDigits", "steps": 22, "checkpoint_freq": 3, "hparams": RESTLESS}
WITH_SMA = RUN | {"hooks": ("sma",), "hparams": RESTLESS | {"sma_start": 2}}


def scores_of(record, variant):
    return record["variants"][variant] if variant else record


def at_best_steps(folder):
    """For each variant, its best step and all that was recorded of the test split there."""
    found = {}
    for variant in ["", *records(folder)[-1]["variants"]]:
        own = [record for record in records(folder) if not variant or variant in record["variants"]]
        best = own[best_steps([source_validation(scores_of(record, variant), [1, 2]) for record in own])]
        diagnostics = {name: by_split.get("env0_in") for name, by_split in best["diagnostics"].items() if not variant}
        metrics = best["metrics"]["values"][variant]["env0_in"]
        found[variant] = best["step"], scores_of(best, variant)["env0_in_acc"], metrics, diagnostics
    return found


def assert_agrees_with_needed(**options):
    for mode in ("selected", "needed"):
        train(mode, eval=mode, **options)
    assert at_best_steps("selected") == at_best_steps("needed")
    return {step for step, *_ in at_best_steps("selected").values()}


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_each_algorithms_weights_are_all_that_its_late_scores_need(algorithm, monkeypatch):
    # The best step is the second, whatever the algorithm learns.
    monkeypatch.setattr("domainbed_drm.core.best_step.Selection.merit", lambda self, record, step, *_: -abs(step - 3))
    for mode in ("selected", "needed"):
        train(mode, eval=mode, algorithm=algorithm, steps=7, checkpoint_freq=3)
    late, at_once = records("selected")[1], records("needed")[1]
    assert "env0_in_acc" not in records("selected")[0]
    for variant, by_split in at_once["metrics"]["values"].items():
        assert late["metrics"]["values"][variant]["env0_in"] == by_split["env0_in"]
    assert late["variant_info"] == at_once["variant_info"]


@pytest.mark.slow
@pytest.mark.parametrize("most_waiting", [1, 30])
def test_variants_hooks_and_adapters_each_get_their_own_best_step(most_waiting, monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_WAITING", most_waiting)
    adapters = tuple(name for name in ADAPTERS.builtins if name not in ("bn", "tent"))
    steps = assert_agrees_with_needed(algorithm="DRM_Residual", adapters=adapters, target_labels=(16,), **WITH_SMA)
    assert len(steps) > 2


def test_the_test_split_is_read_once_for_each_kept_model_and_no_training_split_is(monkeypatch):
    read, batches = Counter(), SplitReader.batches

    def counting(reader, split, size=None, most=None):
        read[split.name, reader.step] += most is None
        return batches(reader, split, size, most)

    monkeypatch.setattr(SplitReader, "batches", counting)
    train("run", eval="selected", **WITH_SMA)
    early = Counter(("env0_in", step) for step, *_ in at_best_steps("run").values() if step < 21)
    validation = {(f"env{domain}_out", step): 2 for domain in (1, 2) for step in range(0, 22, 3)}
    assert early and +read == early + Counter(validation | {("env0_in", 21): 2, ("env0_out", 21): 2})
    train("needed", **WITH_SMA)
    assert records("run")[-1]["constant"].items() < records("needed")[-1]["constant"].items()


@pytest.mark.parametrize("looks", [23, 40])
def test_waiting_models_outlast_stops(looks):
    train("whole", eval="selected", **WITH_SMA)
    assert in_pieces("pieces", looks, eval="selected", **WITH_SMA)
    assert outcome("pieces") == outcome("whole")


def test_a_kill_after_earlier_records_were_rewritten_loses_nothing(monkeypatch, caplog):
    train("whole", eval="selected", **WITH_SMA)
    write = Recorder.write

    def dying(recorder, steps_done, *rest):
        if steps_done == 22:
            raise MemoryError
        return write(recorder, steps_done, *rest)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Recorder, "write", dying)
        train("killed", eval="selected", save_interval=0, **WITH_SMA)
    assert any("env0_in_acc" in record for record in records("killed"))
    train("killed", eval="selected", **WITH_SMA)
    assert outcome("killed") == outcome("whole") and "Resuming after 19 steps" in Path("killed/out.txt").read_text()


def test_a_pause_leaves_no_score_waiting():
    assert_agrees_with_needed(pause_at=15, **WITH_SMA)
    assert records("selected")[-1]["step"] == 15


def test_a_plugins_model_may_be_more_than_its_weights_so_it_is_scored_at_once():
    @register_algorithm
    class Drifting(ERM):
        def update(self, minibatches, unlabeled=None):
            self.offset = minibatches[0][0].flatten(1)[0, :2] * 9 + minibatches[0][1][:2]
            return super().update(minibatches)

        def predict(self, x):
            return super().predict(x) + self.offset

    assert assert_agrees_with_needed(algorithm="Drifting", **RUN) != {21}


def test_a_logging_hook_gets_the_selected_models_test_score(monkeypatch):
    logged = []
    monkeypatch.setattr(HOOKS["tensorboard"], "on_record", lambda hook, run, record: logged.append(record))
    train("run", eval="selected", hooks=("tensorboard",), **RUN)
    step, accuracy, *_ = at_best_steps("run")[""]
    assert step < 21 and logged[step // 3]["env0_in_acc"] == accuracy


def test_the_collector_says_why_an_unfinished_run_has_no_test_score(cli):
    train("run", StopAt(30), eval="selected", **RUN)
    result = cli("collect_results", "--input_dir", "run", "--include_incomplete", "--selection", "training_domain")
    assert "a run scores the test only when it ends" in result.out + result.err
