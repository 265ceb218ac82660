import shutil
from pathlib import Path

import pytest

import domainbed_drm as dg
from helpers import INLINE, train

pytestmark = pytest.mark.usefixtures("few_digits")
COLLECT = ("collect_results", "--input_dir")


def test_a_slim_pack_gives_the_same_tables_and_refuses_the_others(cli, refused):
    Path("out").mkdir()
    run = {"dataset": "ColoredDigits", "steps": 5, "checkpoint_freq": 2}
    hparams = {"backbone": "mlp", "batch_size": 8, "lr": 0.01}
    for algorithm, own in (("ERM", {}), ("DRM", {"drm_selectors": ["pem"], "drm_gamma_grid": []})):
        for place, held_out in enumerate([(2,), (0, 2), (1, 2)]):
            train(f"out/{algorithm}{place}", **run, algorithm=algorithm, test_envs=held_out, hparams=hparams | own)
    adapters = ("--adapters", "labels_only", "--target_labels", 4, 9999, "--selection", "training_domain")
    cli("sweep", "evaluate", "--output_dir", "out", *adapters, *INLINE)
    cli(*COLLECT, "out", "--pack", "whole.pack")
    cli(*COLLECT, "out", "--pack", "slim.pack", "--slim")
    assert Path("slim.pack").stat().st_size < Path("whole.pack").stat().st_size / 2

    def shown(inputs, table, metric, format="text"):
        result = cli(*COLLECT, *inputs, "--table", table, "--metric", metric, "--format", format)
        return result.out, result.err

    for metric, format in (("accuracy", "csv"), ("auroc", "text"), ("nll", "csv")):
        for table in ("benchmark", "summary", "gains", *["compare"] * (metric == "accuracy")):
            assert shown(["slim.pack"], table, metric, format) == shown(["out"], table, metric, format)
    assert "too few samples to label" in shown(["slim.pack"], "benchmark", "auroc")[0]
    ours, theirs = (dg.load_results(source).table("compare", metric="nll") for source in ("slim.pack", "out"))
    assert set(ours.selection) == {"training_domain", "leave_one_out", "oracle"}
    assert ours["mean"].equals(theirs["mean"]) and ours.source_mean.isna().all()
    assert "a slim pack has no nll of the sources" in shown(["slim.pack"], "compare", "nll")[0]

    for inputs in (["slim.pack", "out"], ["whole.pack", "slim.pack"]):
        assert shown(inputs, "train_test", "nll") == shown(["out"], "train_test", "nll")
    cli(*COLLECT, "slim.pack", "--pack", "again.pack")
    for flags in (("--table", "train_test"), ("--select_by", "nll"), ("--figures", "figures"), ("--report", "a.html")):
        assert "that the slim pack again.pack leaves out" in refused(*COLLECT, "again.pack", *flags)
    shutil.rmtree("out/evaluations")
    assert "the slim pack slim.pack" in refused(*COLLECT, "out", "slim.pack", "--table", "train_test")
    assert "needs --pack" in refused(*COLLECT, "out", "--slim")
