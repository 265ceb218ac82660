import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from domainbed_drm import InputError, Metric, load_model, load_results, register_dataset, register_metric
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import with_metrics_by_name
from domainbed_drm.datasets import MultipleDomainDataset, TensorDomain
from domainbed_drm.training.batches.run_data import open_data
from domainbed_drm.training.batches.splits import Split
from domainbed_drm.training.evaluation.tally import Evaluation, Scores
from helpers import make_images, records, train


def measured(logits, labels, groups=None):
    scores, evaluation = Scores(len(labels)), Evaluation()
    for own, y in zip(logits.split(7), labels.split(7), strict=True):
        scores.count({"": own, "opposite": -own}, y)
    evaluation.add(Split(0, "in", np.arange(len(labels)), groups), scores)
    record = with_metrics_by_name(evaluation.fields | {"format_version": 2})
    return [
        {key.removeprefix("env0_in_"): value for key, value in own.items()}
        for own in (record, record["variants"]["opposite"])
    ]


def by_scikit_learn(logits, labels, groups):
    y, probabilities = labels.numpy(), logits.double().softmax(dim=1).numpy()
    predicted, confidence, present = probabilities.argmax(axis=1), probabilities.max(axis=1), np.unique(y)
    in_bin = [(low <= confidence) & (confidence < low + 1 / 15) for low in np.arange(15) / 15]
    gaps = [b.mean() * abs(sk.accuracy_score(y[b], predicted[b]) - confidence[b].mean()) for b in in_bin if b.any()]
    return {
        "auroc": np.mean([sk.roc_auc_score(y == label, probabilities[:, label]) for label in present]),
        "auprc": np.mean([sk.average_precision_score(y == label, probabilities[:, label]) for label in present]),
        "acc": sk.accuracy_score(y, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(y, predicted),
        "macro_f1": sk.f1_score(y, predicted, average="macro", labels=present),
        "worst_class": sk.recall_score(y, predicted, average=None, labels=present).min(),
        "worst_group": min(sk.accuracy_score(y[groups == g], predicted[groups == g]) for g in np.unique(groups)),
        "ece": sum(gaps),
        "nll": sk.log_loss(y, probabilities, labels=range(logits.shape[1])),
    }


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(6))
def test_each_metric_agrees_with_scikit_learn_and_wilds_for_each_variant(seed):
    from domainbed_drm.datasets.wilds import without_version_check

    with without_version_check():
        from wilds.common.metrics.all_metrics import F1, Accuracy

    torch.manual_seed(seed)
    labels = torch.tensor([0, 2, 3, 5][: 2 + seed % 3])[torch.randint(2 + seed % 3, (90,))]  # some classes never occur
    logits = 2 * torch.randn(90, 7) + 2 * torch.eye(7)[labels]
    groups = 2 * torch.randint(4, (90,))
    for ours, own in zip(measured(logits, labels, groups.numpy()), (logits, -logits), strict=True):
        expected = by_scikit_learn(own, labels, groups.numpy())
        assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=2e-6)
        predicted = own.argmax(dim=1)
        assert ours["macro_f1"] == pytest.approx(F1(average="macro").compute(predicted, labels, False).item(), abs=2e-6)
        by_group = [Accuracy().compute(predicted[groups == g], labels[groups == g], False) for g in groups.unique()]
        worst = Accuracy().worst(torch.stack(by_group)).item()  # its own grouping needs torch_scatter
        assert ours["worst_group"] == pytest.approx(worst, abs=2e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sureness", [1, 1000])
def test_the_areas_of_two_classes_agree_with_scikit_learn_despite_ties_and_certainty(seed, sureness):
    torch.manual_seed(seed)
    labels = (torch.rand(200) < 0.1).long()
    scores = sureness * (torch.randn(200) + labels).round()
    expected = sk.roc_auc_score(labels, scores), sk.average_precision_score(labels, scores)
    for logits in (scores[:, None], torch.stack([torch.zeros(200), scores], dim=1)):
        ours, _ = measured(logits, labels)
        assert (ours["auroc"], ours["auprc"]) == pytest.approx(expected, abs=2e-6)


def test_a_split_of_one_class_has_no_areas():
    ours, _ = measured(torch.randn(5, 2), torch.ones(5).long())
    assert np.isnan([ours["auroc"], ours["auprc"]]).all()


def test_certain_single_and_broken_logits():
    labels = torch.tensor([0, 1, 1, 1])
    sure, _ = measured(1000 * torch.eye(2)[[0, 1, 1, 0]], labels)
    assert (sure["ece"], sure["nll"], sure["worst_group"]) == (0.25, 250, pytest.approx(2 / 3, abs=1e-6))
    single, _ = measured(torch.tensor([[-1.0], [1.0], [1.0], [1.0]]), labels)
    assert (single["macro_f1"], single["nll"]) == (1, pytest.approx(np.log1p(np.exp(-1)), abs=1e-6))
    broken, _ = measured(torch.full((4, 2), torch.nan), labels)
    assert np.isnan([broken["ece"], broken["nll"]]).all()


def test_a_run_records_the_metrics_of_its_model_and_a_plugins_needs_no_plugin_to_be_read(monkeypatch):
    @register_dataset
    class Grouped(MultipleDomainDataset):
        ENVIRONMENTS, SMALL_IMAGES, input_shape, num_classes = ["a", "b", "c"], True, (3,), 3

        def __init__(self, *_):
            x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
            self.datasets = [TensorDomain(x + k / 3, x.argmax(dim=1)) for k in range(3)]
            for domain in self.datasets:
                domain.sample_groups = ["young", "old", "other", "young"] * 15

    @register_metric("brier")
    class Brier(Metric):
        HIGHER_IS_BETTER, IS_FRACTION = False, False

        def compute(self, predictions):
            return ((predictions.probabilities - np.eye(3)[predictions.labels]) ** 2).sum(axis=1).mean()

    train("run", dataset="Grouped", algorithm="DRM", steps=3, checkpoint_freq=5)
    spec = RunSpec(dataset="Grouped")
    indices = open_data(spec, {}).split(0, "in").indices
    x, y = Grouped()[0][indices]
    with torch.no_grad():
        logits = load_model("run/model.pkl").head_logits(x)[1]
    expected = by_scikit_learn(logits, y, np.array([0, 1, 2, 0] * 15)[indices])
    expected["brier"] = sk.brier_score_loss(y, logits.double().softmax(dim=1), labels=range(3))

    monkeypatch.setattr("domainbed_drm.core.registry.METRICS._added", {})
    results = load_results("run")
    for name, value in expected.items():
        assert results.records.iloc[-1][f"variants.head1.env0_in_{name}"] == pytest.approx(value, abs=2e-6)
        table = results.table(selection="oracle", metric="accuracy" if name == "acc" else name)
        scale = 1 if name in ("nll", "brier") else 100
        assert table.query("variant == 'head1'")["mean"].item() == pytest.approx(scale * value, abs=2e-4)
    with pytest.raises(InputError, match="Did you mean brier"):
        results.table(metric="Brier")


def test_a_metric_that_fails_is_named():
    register_metric("mine")(type("Mine", (Metric,), {"compute": lambda self, predictions: predictions.logits}))
    with pytest.raises(InputError, match="the metric mine failed: AttributeError"):
        train("run")


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_manifests_groups_follow_its_images_and_leave_its_identity(form):
    rows = [{"path": p, "label": c, "domain": d} for p, c, d in reversed(make_images("."))]
    grouped = [{" Group": "" if "2.png" in row["path"] else int(row["path"][-5])} | row for row in rows]
    for name, own in (("plain", rows), ("grouped", grouped)):
        lines = [",".join(own[0]), *(",".join(map(str, row.values())) for row in own)]
        Path(f"{name}.{form}").write_text("\n".join(lines if form == "csv" else map(json.dumps, own)))
    plain, with_groups = (f"manifest:{name}.{form}" for name in ("plain", "grouped"))
    assert dataset_class(plain)("", [0], {})[1].sample_groups is None
    assert dataset_class(with_groups)("", [0], {})[1].sample_groups.tolist() == ["0", "1", ""] * 2
    assert RunSpec(dataset=plain).info.digest == RunSpec(dataset=with_groups).info.digest


def test_metrics_less_than_double_a_record():
    train("run", algorithm="DRM", dataset="ColoredDigits", steps=2)
    record = records("run")[0]
    assert len(record["metrics"]["values"]) > 20
    assert len(json.dumps(record.pop("metrics"))) < len(json.dumps(record))


def test_records_with_other_groups_are_not_mixed():
    rows = make_images(".", count=5)
    for name, group in (("a", lambda path: path[-5]), ("b", lambda path: path[-5] > "2")):
        Path("m.csv").write_text(
            "\n".join(["path,label,domain,group", *(f"{p},{c},{d},{group(p)}" for p, c, d in rows)])
        )
        train(
            name, dataset="manifest:m.csv", steps=1, trial_seed=ord(name), hparams={"backbone": "mlp", "image_size": 14}
        )
    assert len(load_results("a", "b").table(metric="nll")) and len(load_results("a").table(metric="worst_group"))
    with pytest.raises(InputError, match="the groups of m differ"):
        load_results("a", "b").table(metric="worst_group")
