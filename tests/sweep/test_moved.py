"""sweep evaluate, after the files that the runs read have moved."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch

import domainbed_drm as dg
from helpers import INLINE, make_images

LAUNCH = ["sweep", "launch", "--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1, "--steps", 1, "--test_envs", 1]
LAUNCH += ["--skip_confirmation", "--output_dir", "old/out", "--datasets"]
EVALUATE = ["sweep", "evaluate", "--adapters", "t3a", "--selection", "training_domain", "--output_dir"]
SMALL = {"backbone": "mlp", "image_size": 16, "batch_size": 2}


def write_table(path, shift=0):
    rows = [f"{domain},{n % 2},{n + shift + place / 2}" for place, domain in enumerate("ab") for n in range(20)]
    Path(path).write_text("\n".join(["domain,label,x", *rows]))


def is_scored(folder):
    return set(dg.load_results(folder).table(selection="training_domain").query("variant == 't3a'").test_env) == {
        "b",
        "Avg (1 of 2)",
    }


@pytest.mark.parametrize(("kind", "name"), [("table", "t.csv"), ("folder", "images"), ("manifest", "list.csv")])
def test_it_is_told_where_the_data_is(cli, refused, kind, name):
    rows = make_images("old/data/images", count=5)
    Path("old/data/list.csv").write_text("\n".join(["path,label,domain", *(f"images/{','.join(row)}" for row in rows)]))
    write_table("old/data/t.csv")
    cli(*LAUNCH, f"{kind}:old/data/{name}", *INLINE, "--hparams", json.dumps({} if kind == "table" else SMALL))
    Path("old").rename("new")
    assert "warning" not in cli(*EVALUATE, "new/out", "--dry_run").err  # it moved along with the sweep
    Path("new/data").rename("data")
    assert f"--datasets {kind}:PATH" in refused(*EVALUATE, "new/out")
    assert "warning" not in cli(*EVALUATE, "new/out", "--dry_run", "--data_dir", "data").err
    Path("data", name).rename(f"data/renamed_{name}")
    cli(*EVALUATE, "new/out", *INLINE, "--datasets", f"{kind}:data/renamed_{name}")
    assert is_scored("new/out")


def test_it_is_told_where_a_manifests_images_are(cli, refused):
    rows = make_images("images", count=5)
    Path("list.csv").write_text("\n".join(["path,label,domain", *map(",".join, rows)]))
    flags = ["--hparams", json.dumps(SMALL), "--dataset_options", '{"pattern": "images/{}"}']
    cli(*LAUNCH, "manifest:list.csv", *INLINE, *flags)
    Path("images").rename("moved")
    assert "only a new pattern" in refused(*EVALUATE, "old/out", "--dataset_options", '{"label": "domain"}')
    cli(*EVALUATE, "old/out", *INLINE, "--dataset_options", '{"pattern": "moved/{}"}')
    assert is_scored("old/out")


def test_other_data_is_refused(cli, refused):
    write_table("t.csv")
    cli(*LAUNCH, "table:t.csv", *INLINE)
    write_table("other.csv", shift=1)
    assert "neither the name nor the content" in refused(*EVALUATE, "old/out", "--datasets", "table:other.csv")
    shutil.copyfile("other.csv", "old/t.csv")
    assert "no longer the data" in refused(*EVALUATE, "old/out", "--datasets", "table:old/t.csv")


def test_a_model_isnt_scored_where_its_domains_have_other_indices(cli, refused):
    write_table("t.csv")
    cli(*LAUNCH, "table:t.csv", *INLINE)
    for file in Path("old/out").glob("*/model*.pkl"):
        torch.save(torch.load(file, weights_only=True) | {"sources": ["b"]}, file)
    assert "was trained on b" in refused(*EVALUATE, "old/out")


def test_it_is_told_where_a_frozen_backbones_weights_are(cli, refused):
    make_images("images", count=5)
    for name in ("w.pth", "other.pth"):
        torch.save(timm.create_model("test_resnet").state_dict(), name)
    frozen = {"backbone": "timm/test_resnet", "backbone_weights": "w.pth", "freeze_backbone": True, "image_size": 32}
    cli(*LAUNCH, "folder:images", *INLINE, "--hparams", json.dumps(SMALL | frozen))
    Path("w.pth").rename("moved.pth")
    assert "--backbone_weights PATH" in refused(*EVALUATE, "old/out")
    assert "other.pth holds others" in refused(*EVALUATE, "old/out", "--backbone_weights", "other.pth")
    cli(*EVALUATE, "old/out", *INLINE, "--backbone_weights", "moved.pth")
    assert is_scored("old/out")
