import io
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import domainbed_drm as dg
from domainbed_drm.adapters.heads import formulas
from domainbed_drm.adapters.heads.blocks import UNKNOWN, Block, joined, thinned
from domainbed_drm.adapters.heads.methods import LabelShift, LabelsOnly, Recentre, Refit, TargetHead
from domainbed_drm.adapters.heads.readout import SourceSample, Target
from domainbed_drm.adapters.heads.summary import summarise
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.rules import RULES, select
from domainbed_drm.testing import check_adapter
from domainbed_drm.training.evaluation.head_scorer import adapter_scorers
from domainbed_drm.training.run import Run
from helpers import make_images, records, same_tensors, train, weights

METHODS = [TargetHead, LabelShift, Recentre, LabelsOnly, Refit]
NAMES = ("target_head", "label_shift", "recentre", "labels_only", "refit")
MEANS = 3 * torch.eye(3, 8)
SHIFT = torch.tensor([2.0, -1, -1, 0, 0, 0, 0, 0])
INLINE = ("--command_launcher", "inline", "--skip_confirmation")


def sample(seed, count=600, shift=0.0, noise=1.0, shares=(1, 1, 1), labels=None):
    """Gaussian classes, with the logits that are right for the sources. Also the true labels."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.tensor(shares).float(), count, replacement=True, generator=generator)
    z = MEANS[y] + shift + noise * torch.randn(count, 8, generator=generator)
    return Block(z, z @ MEANS.T / noise**2, torch.where(torch.arange(count) < (labels or 0), y, UNKNOWN)), y


def sources(change=lambda block: block, **options):
    blocks = [sample(seed, labels=600, **options)[0] for seed in range(4)]
    blocks = [change(block._replace(logits=block.logits[:, None])).finite() for block in blocks]
    return SourceSample(summarise(blocks[:2], blocks[2:]), blocks[:2])


def adapted(block, method=TargetHead, known=None):
    head = method.fitted_head(known or sources(), Target(torch.ones(1), [block]))
    return head(block.z, block.logits)


def accuracy(logits, y):
    return float((logits.argmax(dim=1) == y).float().mean())


def test_an_offset_is_recovered():
    (block, y), (labelled, _) = sample(9, shift=SHIFT), sample(9, shift=SHIFT, labels=64)
    assert accuracy(block.logits, y) < 0.7 and accuracy(adapted(block, Recentre), y) > 0.92
    assert accuracy(adapted(block), y) > 0.85
    assert accuracy(adapted(labelled)[64:], y[64:]) > 0.9


@pytest.mark.parametrize("shares", [(1, 1, 1), (8, 1, 1), (1, 0, 0)])
def test_a_target_like_the_sources_keeps_its_predictions_whatever_its_class_frequencies(shares):
    block, _ = sample(9, shares=shares, noise=0.7)
    known = sources(noise=0.7)
    assert formulas.shift_of(known.summary, block).novelty == 0
    assert torch.allclose(adapted(block, known=known), known.summary.temperature * block.logits)


def test_a_target_is_new_only_beyond_the_sources():
    apart = 2 * torch.eye(8)[7]
    blocks = [sample(seed, labels=600, shift=sign * apart)[0] for seed, sign in enumerate((1, -1, 1, -1))]
    blocks = [block._replace(logits=block.logits[:, None]) for block in blocks]
    summary = summarise(blocks[:2], blocks[2:])
    novelty = [formulas.shift_of(summary, sample(9, shift=times * apart)[0]).novelty for times in (0.5, -1, 2)]
    assert novelty[:2] == [0, 0] and novelty[2] > 0.95


def test_clusters_that_have_moved_along_an_unused_feature_are_found():
    block, y = sample(9, noise=1.5)
    block = block._replace(z=block.z + 8 * F.one_hot(y + 3, 8))
    assert accuracy(block.logits, y) < 0.9 and accuracy(adapted(block, known=sources(noise=1.5)), y) > 0.99


def test_em_recovers_the_class_frequencies():
    block, _ = sample(9, 4000, noise=2.0, shares=(8, 1, 1))
    found = adapted(block, LabelShift, sources(noise=2.0)).softmax(dim=1).mean(dim=0)
    assert found.tolist() == pytest.approx([0.8, 0.1, 0.1], abs=0.04)


def test_where_classes_overlap_it_takes_labels_to_change_much():
    known, (block, y) = sources(noise=4.0), sample(9, shift=3 * SHIFT, noise=4.0)
    assert known.summary.separation < 0.45
    assert accuracy(adapted(block, known=known), block.logits.argmax(dim=1)) > 0.9
    labelled, _ = sample(9, shift=3 * SHIFT, noise=4.0, labels=64)
    assert accuracy(adapted(labelled, known=known)[64:], y[64:]) > accuracy(block.logits, y) + 0.05


def test_labels_overrule_sources_that_mislead():
    block, y = sample(9, labels=64)
    misled = block._replace(logits=block.logits.roll(1, dims=1))
    assert accuracy(misled.logits, y) < 0.1 and accuracy(adapted(misled)[64:], y[64:]) > 0.9


def test_a_few_labels_of_a_rare_class_hardly_change_the_ranking():
    rare = {"noise": 3.0, "shares": (15, 1, 0)}

    def with_prior(block):
        return block._replace(logits=block.logits + torch.tensor([15, 1, 1e-9]).log())

    known, losses = sources(with_prior, **rare), []
    for seed in range(9, 14):
        block, y = sample(seed, 2000, labels=30, **rare)
        scores = with_prior(block).logits, adapted(with_prior(block), known=known)
        before, after = (roc_auc_score(y, own[:, 1] - own[:, 0]) for own in scores)
        losses.append(before - after)
    assert np.mean(losses) < 0.003


def test_the_rivals_heads_are_logistic_regressions():
    known, (block, y) = sources(), sample(9, 40, shift=SHIFT, labels=40)
    z, labels = (torch.cat([own[place] for own in (*known.training, block)]) for place in (0, 2))
    x = F.pad(8**0.5 * (z - known.summary.centre) / known.summary.radius, (0, 1), value=1).double().numpy()
    theirs = LogisticRegression(fit_intercept=False, tol=1e-8, max_iter=999)
    expected = theirs.fit(x[-40:], y).predict_proba(x[-40:])
    assert adapted(block, LabelsOnly).softmax(dim=1).numpy() == pytest.approx(expected, abs=1e-3)
    expected = theirs.fit(x, labels, 1240 / 3 / np.repeat([600, 40], [1200, 40])).predict_proba(x[-40:])
    assert adapted(block, Refit).softmax(dim=1).numpy() == pytest.approx(expected, abs=1e-3)


def test_the_clusters_follow_the_manuals_formulas_written_out():
    known, (block, _) = sources(), sample(9, 90, shift=SHIFT)
    summary, start = known.summary, known.summary.temperature * block.logits
    expected = start.softmax(dim=1).mean(dim=0) @ summary.class_means
    x = block.z - block.z.mean(dim=0) + (expected - summary.centre) / 2
    variances, axes = torch.linalg.eigh(x.T @ x / 90)
    u = F.normalize(x @ axes / (variances + variances.mean()).sqrt())
    neighbours = torch.cdist(u, u).argsort(dim=1)[:, 1:6]
    trust, logits = 4 * summary.separation**3 * formulas.shift_of(summary, block).novelty, start
    for _ in range(10):
        r = logits.softmax(dim=1)
        for _ in range(3):
            r = r[neighbours].mean(dim=1)
        n = r.sum(dim=0)
        mu = r.T @ u / (n[:, None] + 5)
        V = (torch.einsum("ic,icd,ice->de", r, u[:, None] - mu, u[:, None] - mu) + 30 * torch.eye(8) / 8) / 120
        shares = (n + 30 * summary.frequencies) / 120
        logits = start + trust * (u @ V.inverse() @ mu.T - (mu @ V.inverse() @ mu.T).diag() / 2 + shares.log())
    ours, theirs = (own - own.mean(dim=1, keepdim=True) for own in (adapted(block), logits))
    assert trust > 1 and torch.allclose(ours / ours.norm(), theirs / theirs.norm(), atol=1e-4)


def test_a_large_target_is_thinned_whatever_its_order_and_keeps_its_few_labels():
    block, _ = sample(9, labels=16)
    parts = torch.randperm(600, generator=torch.Generator().manual_seed(0)).split(77)
    whole, shuffled = thinned([block], 100), thinned([Block(*(own[p] for own in block)) for p in parts], 100)
    assert len(whole.z) == 116 and len(whole.labelled().z) == 16
    assert torch.equal(whole.z.sort(dim=0).values, shuffled.z.sort(dim=0).values)


@pytest.mark.parametrize("most", [100, 8192])
def test_the_order_of_repeated_rows_of_categories_doesnt_matter(monkeypatch, most):
    monkeypatch.setattr(formulas, "FITTED_SAMPLES", most)
    block, _ = sample(9, shift=SHIFT, labels=32)
    z = 3.0 * torch.cat([F.one_hot(own.argmax(dim=1)) for own in block.z.split([3, 5], dim=1)], dim=1)
    block = Block(z, z @ MEANS.T, block.labels)
    backwards = adapted(Block(*(own.flip(0) for own in block)))
    assert torch.equal(backwards.flip(0), adapted(block))


@pytest.mark.parametrize("alone_in", ["class", "source"])
def test_a_sample_that_is_alone_leaves_no_trace_in_the_summary(alone_in):
    def summary(value):
        blocks = [sample(seed, 50, labels=50, shares=(1, 1, 0))[0] for seed in range(2)]
        lone = Block(torch.full((1, 8), value), torch.zeros(1, 3), torch.tensor([2 if alone_in == "class" else 0]))
        blocks = [blocks[0], joined([blocks[1], lone])] if alone_in == "class" else [*blocks, lone]
        blocks = [block._replace(logits=block.logits[:, None]) for block in blocks]
        return summarise(blocks, blocks)

    torch.testing.assert_close(summary(1.0), summary(9.0), rtol=0, atol=0)
    assert (summary(1.0).frequencies[2] > 0) == (alone_in == "class")


def test_probabilities_are_calibrated_though_the_model_is_too_sure():
    known = sources(lambda block: block._replace(logits=5 * block.logits), noise=1.5)
    assert known.summary.temperature == pytest.approx(1 / 5, rel=0.15)
    block, y = sample(9, 4000, noise=1.5, shift=torch.eye(8)[7])
    assert formulas.trust_in_clusters(known.summary, formulas.shift_of(known.summary, block)) > 1
    logits = adapted(block._replace(logits=5 * block.logits), known=known)
    assert float(logits.softmax(dim=1).amax(dim=1).mean()) == pytest.approx(accuracy(logits, y), abs=0.025)
    assert F.cross_entropy(logits, y) < F.cross_entropy(block.logits, y) + 0.02


@pytest.mark.parametrize("method", METHODS)
def test_neither_order_nor_blocks_matter(method):
    block, _ = sample(9, shift=SHIFT, labels=16)
    parts = torch.randperm(600, generator=torch.Generator().manual_seed(0)).split(77)
    head = method.fitted_head(sources(), Target(torch.ones(1), [Block(*(own[p] for own in block)) for p in parts]))
    assert torch.allclose(head(*block[:2]).softmax(dim=1), adapted(block, method).softmax(dim=1), atol=1e-3)


@pytest.mark.parametrize("target", [{"shares": (1, 0, 0)}, {"shares": (1, 1, 0)}, {"count": 10}, {"count": 1}], ids=str)
@pytest.mark.parametrize("shift", [0, 2])
def test_a_target_of_few_classes_or_samples_keeps_its_accuracy(target, shift):
    block, y = sample(9, shift=shift * torch.eye(8)[7], **target)
    assert accuracy(adapted(block), y) >= accuracy(block.logits, y) - 0.03


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_data_gives_finite_logits(method):
    def constant(block):
        return block._replace(z=torch.ones_like(block.z))

    block, _ = sample(9, 10, labels=3)
    for known in (sources(shares=(1, 0, 0)), sources(shares=(1, 1, 0)), sources(constant), sources(noise=1e-3)):
        for target in (block, constant(block)):
            assert adapted(target, method, known).isfinite().all()


@pytest.mark.parametrize("method", METHODS)
def test_samples_that_arent_finite_take_no_part(method):
    block, _ = sample(9, shift=SHIFT, labels=16)
    broken = Block(*(torch.cat([own[:3], own]) for own in block))
    broken.z[0], broken.logits[1], broken.logits[2, 0] = math.nan, math.nan, math.inf
    found = adapted(broken, method)
    assert torch.allclose(found[3:], adapted(block, method), atol=1e-4) and not found[:3].isfinite().all(dim=1).any()
    broken.z[0] = 1e20  # its square isn't
    assert torch.allclose(adapted(broken, method)[3:], found[3:], atol=1e-4)
    diverged = sources(lambda own: own._replace(logits=own.logits * math.nan))
    assert adapted(block._replace(logits=block.logits * math.nan), method, diverged).isnan().all()


@pytest.mark.parametrize("method", [TargetHead, LabelsOnly])
def test_they_pass_the_checks_of_an_adapter(method):
    check_adapter(method)


def make_table(sizes=(150, 150, 300)):
    frames = []
    for seed, (site, count) in enumerate(zip("abc", sizes, strict=True)):
        block, y = sample(seed, count, shift=SHIFT * (site == "c"))
        frame = pd.DataFrame(block.z.numpy()).add_prefix("x")
        frames.append(frame.assign(disease=np.array(["flu", "cold", "none"])[y], domain=site))
    pd.concat(frames).to_csv("sites.csv", index=False)
    return frames


TABLE = {"dataset": "table:sites.csv", "dataset_options": {"label": "disease"}}
RUN = TABLE | {"test_envs": (2,), "hparams": {"lr": 0.03, "linear_encoder": True}, "steps": 30, "checkpoint_freq": 15}


def test_a_run_keeps_its_numbers_and_on_drm_starts_from_mix(monkeypatch):
    make_table()
    monkeypatch.setattr(formulas, "MOST_TRUST", 0)
    train("plain", algorithm="DRM", **RUN)
    train("adapted", algorithm="DRM", adapters=("target_head",), **RUN)
    assert same_tensors(weights("plain"), weights("adapted"))
    for plain, record in zip(records("plain"), records("adapted"), strict=True):
        assert record["variants"] == plain["variants"] | {"target_head": plain["variants"]["mix"]}
    args = RunSpec().resolved().args()
    assert run_id(args) == run_id({name: value for name, value in args.items() if name != "target_labels"})


def test_labels_come_from_the_out_split_and_scored_ones_have_no_effect(monkeypatch):
    @dg.register_adapter("own")
    class Own(TargetHead):
        pass

    make_table()
    spec = RunSpec(output_dir="run", algorithm="DRM_Residual", adapters=(*NAMES, "own"), target_labels=(8, 61), **RUN)
    Path("run").mkdir()
    with Run(spec) as run:
        run.train(StopRequest())
        reader, scored, pool = run.evaluator._reader(), run.data.split(2, "in"), run.data.split(2, "out")

        def rows(batches):
            return {tuple(row) for x, _ in batches for row in x.tolist()}

        def predictions():
            scorers = adapter_scorers(reader, {name: name for name in spec.adapters}, run.algorithm, run.hparams)
            return {name: own.predicted.tolist() for s in scorers for name, own in s.score(scored).predictions()}

        few, more = (rows(reader.target_labels(scored, count)) for count in (8, 20))
        assert len(few) == 8 and few < more < rows(reader.batches(pool))
        assert few == rows(replace(reader, step=0, spec=replace(run.spec, seed=5)).target_labels(scored, 8))
        before, batches = predictions(), reader.batches
        monkeypatch.setattr(
            reader, "batches", lambda s, *rest: ((x, y.roll(1) if s is scored else y) for x, y in batches(s, *rest))
        )
        assert predictions() == before
    assert not [name for name in before if "@61" in name or name in ("refit", "labels_only")]
    assert before["own"] == before["target_head"] and before["own@8"] == before["target_head@8"] != before["own"]
    scores = records("run")[-1]["variants"]
    assert scores["target_head@8"]["env2_out_acc"] == scores["target_head"]["env2_out_acc"]
    assert scores["target_head"]["env2_in_acc"] > scores["mix"]["env2_in_acc"]


def test_a_sweep_and_its_evaluation_put_labelled_rows_apart(cli):
    make_table()
    data = ("--datasets", "table:sites.csv", "--dataset_options", '{"label": "disease"}', "--output_dir", "out")
    methods = ("--algorithms", "LogisticRegression", "GradientBoosting", "--hparams", '{"boosting_rounds": 2}')
    adapters = ("--adapters", "target_head", "labels_only", "--target_labels", 8, 40)
    result = cli("sweep", "launch", *data, *methods, *adapters, "--n_hparams", 2, "--n_trials", 1, *INLINE)
    assert "GradientBoosting has no linear last layer" in result.err
    cli("sweep", "evaluate", "--output_dir", "out", "--adapters", "refit", "--target_labels", 8, 40, *INLINE)

    experiments = group_runs(*load_runs(["out"]), include_incomplete=False)
    (linear,) = [own for own in experiments if own.algorithm == "LogisticRegression"]
    for rule in RULES:
        chosen = select(linear, rule, (2,), 2)
        assert chosen["target_head@40"][0].run is chosen["target_head"][0].run
        assert chosen["target_head@40"][0].validation == chosen["target_head"][0].validation
        assert chosen["labels_only@8"][0].validation == chosen[""][0].validation

    text = cli("collect_results", "--input_dir", "out", "--selection", "training_domain", "--format", "markdown").out
    text = text.replace("\\", "")
    lines = text.splitlines()
    order = ["Transductive", "+target_head *", "With 8 labels", "+refit@8", "With 40 labels", "+target_head@40"]
    places = [next(place for place, line in enumerate(lines) if part in line) for part in order]
    assert places == sorted(places) and lines[places[-1]].split().count("X") == 3  # a, b and the average
    for count in ("@8", "@40"):  # each group has a best of its own on c
        assert any("**" in line.split("|")[4] for line in lines if line.startswith("|") and count in line)
    assert "for @40: the out split of a, b has too few" in " ".join(text.split())
    assert "GradientBoosting+" not in text and "sweep evaluate scores" not in " ".join(text.split())
    summary = " ".join(cli("collect_results", "--input_dir", "out", "--table", "summary").out.split())
    assert "Among the methods with 8 labels of the held-out domain" in summary


def test_labels_and_adapters_that_dont_go_together_are_refused(refused):
    assert "needs an adapter that takes labels" in refused("train", "--adapters", "t3a", "--target_labels", 8)
    assert "refit needs labels" in refused("train", "--adapters", "refit")


@pytest.mark.parametrize("algorithm", ["LogisticRegression", "DRM_Residual"])
def test_a_fitted_model_adapts_and_is_saved(cli, algorithm):
    a, b, new = make_table()
    pd.concat([a, b]).to_csv("sites.csv", index=False)
    steps = {"steps": 60, "hparams": RUN["hparams"]} if "DRM" in algorithm else {}
    model = dg.fit_model(**TABLE, algorithm=algorithm, output="model.pkl", **steps)

    def right():
        return (model.classify(new)["class"] == new["disease"]).mean()

    before = right()
    if "DRM" in algorithm:
        model.adapt(new, "mix")
    start, sentence = model.classify(new)["class"], model.adapt(new, "target_head")
    assert "clusters of 300 inputs, since" in sentence and right() > before + 0.03
    assert f"likeliest class of {(model.classify(new)['class'] != start).sum()} inputs" in sentence
    labels = new["disease"].where(new.index < 16)
    with torch.inference_mode():
        assert "16 labels" in model.adapt(new, variant="target_head", labels=labels)
    probabilities = model.predict_proba(new)
    assert model.predict_proba(new[:1]) == pytest.approx(probabilities[:1], abs=1e-5)
    assert model(model.preprocessing(new)).softmax(dim=1).detach().numpy() == pytest.approx(probabilities, abs=1e-5)
    model.save("adapted.pkl")
    assert (dg.load_model("adapted.pkl").predict_proba(new) == probabilities).all()

    new.assign(disease=labels).to_csv("new.csv", index=False)
    result = cli("predict", "--model", "model.pkl", "new.csv", "--adapt_to", "new.csv", "--variant", "target_head")
    assert "16 labels" in result.err
    # The first fits anew, and rounding can end its L-BFGS a step sooner or later.
    for out, tolerance in ((result.out, 5e-3), (cli("predict", "--model", "adapted.pkl", "new.csv").out, 1e-4)):
        confidence = pd.read_csv(io.StringIO(out))["confidence"].to_numpy()
        assert confidence == pytest.approx(probabilities.max(1), abs=tolerance)

    for mistake, message in ((labels[:5], "5 labels for 300"), (["mumps"] * 300, "mumps"), ("disease", "a list")):
        with pytest.raises(InputError, match=message):
            model.adapt(new, "target_head", labels=mistake)
    assert (model.predict_proba(new) == probabilities).all()
    model.output_layers()[0].weight.data += 1
    with pytest.raises(InputError, match="further training"):
        model.adapt(new, "target_head")


def test_a_model_of_arrays_takes_labels_from_a_file_and_one_of_images_takes_none(cli):
    block, y = sample(0, 120)
    np.savez("own.npz", x=block.z.numpy(), y=y.numpy(), domain=np.arange(120) % 2)
    np.savez("new.npz", x=block.z[:20].numpy(), y=np.where(np.arange(20) < 7, y[:20].numpy(), np.nan))
    dg.fit_model(dataset="arrays:own.npz", algorithm="LogisticRegression", output="arrays.pkl")
    adapt = ("predict", "--variant", "target_head", "--adapt_to")
    assert "7 labels" in cli(*adapt, "new.npz", "--model", "arrays.pkl", "new.npz").err

    make_images("data", "abc")
    frozen = {"resnet18": True, "backbone_weights": "random", "freeze_backbone": True, "image_size": 28}
    train("run", dataset="folder:data", hparams=frozen | {"batch_size": 2}, adapters=("target_head",), steps=1)
    result = cli(*adapt, "data/a", "--model", "run", "data/a")
    assert "target_head" in result.err and "fitted a head" not in result.err and len(result.out.splitlines()) == 7


def test_a_runs_model_adapts_as_its_row_did_and_only_if_it_asked():
    *_, new = make_table()
    train("plain", **RUN)
    with pytest.raises(InputError, match="Train the model again with fit"):
        dg.load_model("plain").adapt(new, "target_head")
    train("run", adapters=("target_head",), **RUN)
    with Run(RunSpec(output_dir="run", **RUN)) as run:
        scored = new.iloc[run.data.split(2, "in").indices]
    model = dg.load_model("run/model.pkl")
    model.adapt(scored, "target_head")
    recorded = records("run")[-1]["variants"]["target_head"]["env2_in_acc"]
    assert (model.classify(scored)["class"] == scored["disease"]).mean() == pytest.approx(recorded)
