import re
from pathlib import Path

import numpy as np
import pytest

from domainbed_drm.cli.study.bound import bound_terms


def numbers(line):
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


@pytest.mark.slow
def test_the_counterexample_defeats_invariance_and_not_drm(cli):
    lines = cli("study", "counterexample").out.splitlines()
    errors = {line.split("  ")[0]: numbers(line) for line in lines if numbers(line)}
    red, blue, orange, green = errors["Invariant representation"]
    assert [red + blue, orange + green] == pytest.approx([100, 100], abs=2)
    assert max(max(errors[f"DRM ({selector})"]) for selector in ("csm", "l2sm", "nnm")) < 5
    assert min(errors["DRM (pem)"]) > 40  # the head of the far side is the surer one
    assert {file.name for file in Path("study_output").iterdir()} == {"counterexample.png", "counterexample.pdf"}


@pytest.mark.slow
def test_the_bounds_hold_on_the_gaussians(cli):
    rows = [row for row in map(numbers, cli("study", "bound").out.splitlines()) if len(row) == 5]
    assert len(rows) == 20
    assert all(error <= bound for _, error, _, _, bound in rows)
    # DRM's heads learn their sources' labels, so on orange the error is the shift, and the bound is tight.
    for (_, error, fit, _, bound), exact in zip(rows[10:15], [0.5, 0.375, 0.25, 0.125, 0], strict=True):
        assert [error, fit, bound] == pytest.approx([exact, 0, exact], abs=0.05)
    # On orange, the blue labels are wrong on the left half, and the red ones nowhere.
    assert [row[3] for row in rows[:5]] == pytest.approx([0.5, 0.375, 0.25, 0.125, 0], abs=0.001)


@pytest.mark.parametrize("head_for_each_source", [False, True])
def test_both_inequalities_on_random_finite_distributions(head_for_each_source):
    slack = []
    for seed in range(500):
        r = np.random.RandomState(seed)
        sources, points = r.randint(1, 5), r.randint(2, 9)
        support = np.append(r.rand(points - 1) < 0.7, True)
        masses = r.gamma(0.3, size=(sources + 1, points)) * (support | (r.rand(sources + 1, points) < 0.5))
        masses[-1] *= support
        masses /= masses.sum(axis=1, keepdims=True)
        labels = r.rand(sources + 1, points).round(seed % 3)  # hard labels, and soft ones
        hypotheses = r.randint(2, size=(sources, points) if head_for_each_source else points)
        alpha = r.dirichlet(np.ones(sources))
        terms = bound_terms(alpha, hypotheses, masses[:-1], labels[:-1], masses[-1], labels[-1])

        heads = np.broadcast_to(hypotheses, (sources, points))
        weights = [(k, x, alpha[k] * masses[-1, x]) for k in range(sources) for x in range(points)]
        assert terms.error == pytest.approx(sum(w * abs(heads[k, x] - labels[-1, x]) for k, x, w in weights))
        assert terms.fit == pytest.approx(sum(w * abs(heads[k, x] - labels[k, x]) for k, x, w in weights))
        slack.append(terms.bound - terms.error)
    assert -1e-12 < min(slack) < 1e-12 and max(slack) > 0.5  # they hold, and are sometimes tight


def test_a_source_that_misses_part_of_the_target_is_refused():
    with pytest.raises(ValueError, match="mass wherever"):
        bound_terms(np.ones(1), np.ones(2), np.array([[1.0, 0.0]]), np.ones((1, 2)), np.full(2, 0.5), np.ones(2))


def test_an_unknown_study(refused):
    assert "Did you mean bound" in refused("study", "bounds")


@pytest.mark.slow
def test_the_mixture_study_shows_a_gain_and_a_loss(cli, monkeypatch):
    monkeypatch.setattr("domainbed_drm.cli.study.mixture.TRIALS", 1)
    blocks = cli("study", "mixture").out.split("\n\n")
    by_gap, *_, by_share, by_shape = ([numbers(line)[-5:] for line in block.splitlines()[3:]] for block in blocks[:6])
    assert by_share[-1][-1] < 0.6 < by_share[0][-1]  # R² falls as one class takes over
    (_, _, without_gap, _, _), *_, (erm, _, with_gap, _, r2) = by_gap
    assert max(erm, without_gap) < 50 < 80 < with_gap and r2 > 0.8
    erm, _, mix, _, r2 = by_shape[-1]
    assert mix < erm - 15 and r2 > 0.8  # the inputs look just as if the colour had turned
