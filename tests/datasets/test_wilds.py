"""The real wilds package, on small made-up data in the real layouts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.datasets.wilds import _fmow, without_version_check
from helpers import make_camelyon, noise_image, records, train

QUICK = {"backbone": "mlp", "batch_size": 2, "image_size": 28}


@pytest.fixture
def fmow():
    root = Path("data/fmow_v1.1")
    (root / "images").mkdir(parents=True)
    (root / "RELEASE_v1.1.txt").touch()
    regions = {"USA": "Americas", "FRA": "Europe", "JPN": "Asia", "KEN": "Africa", "AUS": "Oceania"}
    (root / "country_code_mapping.csv").write_text("\n".join(["alpha-3,region", *map(",".join, regions.items())]))
    lines = ["split,category,timestamp,country_code"]
    for row in range(36):
        stamp = f"20{10 + row % 8}-03-01T10:00:00{'.5' * (row % 2)}Z"  # the real file mixes both forms
        lines.append(
            f"{'seq' if row < 6 else 'train'},{['airport', 'zoo'][row // 6 % 2]},{stamp},{[*regions, 'XXX'][row % 6]}"
        )
        if row >= 6:
            noise_image(row).save(root / f"images/rgb_img_{row}.png")
    (root / "rgb_metadata.csv").write_text("\n".join(lines))


def test_camelyon():
    make_camelyon("data/camelyon17_v1.0")
    dataset = dataset_class("WILDSCamelyon")("data", [0], {})
    assert [domain.targets.tolist() for domain in dataset] == [[0, 1, 0, 1, 0]] * 5
    assert dataset[3].files.paths[1].endswith("patches/patient_003_node_0/patch_patient_003_node_0_x_1_y_0.png")
    assert dataset[3].sample_groups.tolist() == [3] * 5  # its slide
    assert dataset[1][0][0].shape == (3, 224, 224)
    train("run", dataset="WILDSCamelyon", data_dir="data", hparams=QUICK, steps=1)
    assert records("run")[0]["domains"] == [f"hospital_{k}" for k in range(5)]


def test_fmow(fmow):
    dataset = dataset_class("WILDSFMoW")("data", [2], {"image_size": 16})
    assert (len(dataset), dataset.num_classes, dataset[2].targets.tolist()) == (6, 62, [61, 0, 61, 0, 61])
    assert np.array_equal(dataset[2].read_stored(0)[0].transpose(1, 2, 0), noise_image(8).resize((16, 16), 2))
    train("run", dataset="WILDSFMoW", data_dir="data", hparams=QUICK, steps=1)
    assert "env5_out_acc" in records("run")[0]


def test_fmows_official_metric_is_that_of_wilds(fmow):
    with without_version_check():
        theirs = _fmow("data").dataset
    regions = theirs.metadata_map["region"]
    counted = [regions[domain] for domain in CATALOGUE["WILDSFMoW"].official.worst_of]
    assert set(regions) - set(counted) == {"Other"} and len(counted) == 5
    for number, domain in enumerate(dataset_class("WILDSFMoW")("data", [2], {})):
        assert set(domain.sample_groups) == {number}


def test_missing_data_gets_the_download_command(refused):
    assert "download WILDSFMoW --data_dir data" in refused("train", "--dataset", "WILDSFMoW", "--data_dir", "data")
    assert not Path("data").exists()


def test_importing_wilds_makes_no_network_request():
    make_camelyon("data/camelyon17_v1.0")
    Path("outdated.py").write_text(
        "def check_outdated(*args):\n    open('asked', 'w')"
    )  # all that wilds would ask through
    program = "from domainbed_drm.datasets.wilds import list_wilds; list_wilds('WILDSCamelyon', 'data')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not Path("asked").exists()
    subprocess.run([sys.executable, "-c", "import wilds"], check=True)
    assert Path("asked").exists()
