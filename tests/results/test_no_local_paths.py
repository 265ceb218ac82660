import json
import lzma
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from helpers import INLINE, ROOT, make_images, run_folders

PRIVATE = "private_folder"


def on_a_table(folder, inputs):
    frame = pd.read_csv(inputs / "plain.csv")
    frame.assign(ssn=[f"{PRIVATE}{n}" for n in frame.index]).to_csv(folder / "own.csv", index=False)
    return f"table:{folder}/own.csv", {"ignore": "ssn"}, {}


def on_a_manifest(folder, inputs):
    rows = make_images(folder / "images", "abc")
    pd.DataFrame(rows, columns=["path", "label", "domain"]).to_csv(folder / "own.csv", index=False)
    shutil.copyfile(inputs / "extra_head.pth", folder / "weights.pth")
    hparams = {"backbone": "timm/resnet18", "backbone_weights": f"{folder}/weights.pth", "freeze_backbone": True}
    return f"manifest:{folder}/own.csv", {"pattern": f"{folder}/images/{{}}"}, hparams | {"image_size": 32}


@pytest.mark.parametrize("own_data", [on_a_table, on_a_manifest])
def test_what_gets_shared_names_no_local_path(cli, inputs, own_data):
    folder = Path(PRIVATE, "work").absolute()
    folder.mkdir(parents=True)
    dataset, options, hparams = own_data(folder, inputs)
    plugin = shutil.copy(ROOT / "algorithms/spectral_decoupling.py", folder)
    flags = ["--dataset_options", json.dumps(options), "--hparams", json.dumps(hparams), "--steps", 2]
    flags += ["--plugin", plugin, "--cache_dir", folder / "cache", "--data_dir", folder]
    sweep = [
        "--algorithms",
        "Decoupled",
        "--test_envs",
        0,
        1,
        "--n_hparams",
        1,
        "--n_trials",
        1,
        "--single_test_envs",
        *INLINE,
    ]
    cli("sweep", "launch", "--datasets", dataset, *flags, *sweep, "--skip_confirmation", "--output_dir", folder / "out")
    cli("sweep", "evaluate", "--output_dir", folder / "out", "--adapters", "t3a", "--plugin", plugin, *INLINE)
    cli("fit", "--dataset", dataset, *flags, "--algorithm", "Decoupled", "--output", folder / "fit.pkl")
    (run_folders(folder / "out")[0] / "done").unlink()  # so that warnings name a run

    collect = ["collect_results", "--input_dir", folder / "out"]
    cli(*collect, "--pack", "shared.pack", "--report", "report.html")
    shared = {"pack": lzma.decompress(Path("shared.pack").read_bytes()), "report": Path("report.html").read_text()}
    for file in (folder / "fit.pkl", *run_folders(folder / "out")[1].glob("model*.pkl")):
        shared[file.name] = torch.load(file, weights_only=True) | {"model_dict": None}
    for format in ("csv", "json", "latex"):
        shared[format] = cli(*collect, "--format", format).out
    assert [name for name, content in shared.items() if PRIVATE in str(content) or "pytest-" in str(content)] == []
