"""The suite's script, on tiny made-up copies of its sources, and its recipe."""

import importlib.util
import re
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

from domainbed_drm.sweep.planning.jobs import make_jobs
from domainbed_drm.sweep.settling import sweep_options
from helpers import ROOT, make_images

UNSEEN = ("vowels.parquet", "sentences.parquet")


@pytest.fixture
def script(monkeypatch):
    spec = importlib.util.spec_from_file_location("build_suite", ROOT / "datasets/build_suite.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "HOST", f"{Path('host').absolute().as_uri()}/")
    return module


def put(name, text=""):
    file = Path("datasets/clones", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return file


def built(script, name):
    assert script.main(["--only", name]) == 0
    file = Path("datasets/suite", name)
    if file.suffix == ".npz":
        return dict(np.load(file))
    return pd.read_csv(file) if file.suffix == ".csv" else pd.read_parquet(file)


def test_it_clones_the_pinned_commit_once_and_keeps_no_half(script, capsys):
    source = Path("host/scikit-multiflow/streaming-datasets")
    source.mkdir(parents=True)
    git = ["git", "-C", source, "-c", "user.name=T", "-c", "user.email=t@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    for count in (16, 8):
        (source / "elec.csv").write_text("price,class\n" + "".join(f"{n},{n % 2}\n" for n in range(count)))
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", "rows"], check=True)

    assert script.main(["--only", "electricity.npz"]) == 1  # this copy lacks the real commit
    assert "can't build electricity.npz" in capsys.readouterr().err and not list(Path("datasets").glob("*/*"))
    first = subprocess.check_output([*git, "rev-parse", "HEAD~"], text=True).strip()
    script.REPOSITORIES["streaming-datasets"] = ("scikit-multiflow", first)
    arrays = built(script, "electricity.npz")
    assert arrays["x"].ravel().tolist() == list(range(16))
    assert arrays["domain"].tolist() == [f"period{n // 2:02}" for n in range(16)]
    assert script.main(["--only", "electricity.npz"]) == 0 and "kept" in capsys.readouterr().out


def test_a_tone_falls_in_its_band(script):
    tone = np.sin(2 * np.pi * 42 * np.arange(2500) / 1024)[:, None]
    for fault, load in product(script.FAULTS, range(4)):
        savemat(put(f"CWRU-1/Data/12k_DE/{fault}_{load}.mat"), {"X1_BA_time": 0 * tone, "X1_DE_time": tone})
    arrays = built(script, "bearings.npz")
    assert arrays["x"].shape == (9 * 4 * 2, 128) and set(arrays["x"].argmax(axis=1)) == {10}


def test_windows_of_motion_stay_inside_their_activity(script):
    folder = "Human-Activity-Recognition-Using-Smartphones.github.io/Data/Original-Data/HAPT-Dataset/Raw-Data"
    put(f"{folder}/labels.txt", "1 2 5 11 300\n1 2 7 301 450\n1 2 1 451 578\n")
    for kind in ("acc", "gyro"):
        np.savetxt(put(f"{folder}/{kind}_exp01_user02.txt"), np.arange(1, 601).repeat(3).reshape(-1, 3))
    arrays = built(script, "activities.npz")
    assert arrays["x"].shape == (3, 93) and arrays["x"][:, 0].tolist() == [74.5, 202.5, 514.5]
    assert arrays["y"].tolist() == ["standing", "standing", "walking"] and set(arrays["domain"]) == {"s02"}
    raw = built(script, "activity_windows.npz")
    assert raw["x"].shape == (3, 6, 128) and raw["x"][1, 5].tolist() == list(range(139, 267))
    assert raw["y"].tolist() == arrays["y"].tolist()


def test_the_tables(script):
    for batch in range(1, 11):
        put(f"Gas-Sensor-Array-Drift/Dataset/batch{batch}.dat", f"3 1:{batch} 128:0.5\n")
    gas = built(script, "gas.npz")
    assert gas["x"][:, 0].tolist() == [1, 2, 3, 4, 5, 6, 8, 9] and set(gas["y"]) == {"gas3"}

    for project in script.PROJECTS:
        put(f"DefectData/inst/extdata/terapromise/ck/{project}.csv", "name,wmc,avg_cc,bug\na,1,2,0\nb,3,4,5\n")
    defects = built(script, "defects.npz")
    assert defects["x"][:2].tolist() == [[1, 2], [3, 4]] and defects["y"].tolist() == ["clean", "buggy"] * 12

    for hospital in script.HOSPITALS:
        put(f"ProbabilisticGraphModels/processed.{hospital}.data", "1," * 12 + "?,0\n" + "1," * 13 + "3\n")
    heart = built(script, "heart.csv")
    assert list(heart.disease) == ["no", "yes"] * 4 and list(heart.thal.isna()) == [True, False] * 4

    calls = "".join(f"cook,1,{month},99,30,no\n" for month in ("may", "jul", "jan", "jun", "dec", "feb"))
    put("GatedTabTransformer/data/bank-full.csv", "job,day,month,duration,age,y\n" + calls)
    bank = built(script, "bank.npz")
    assert bank["domain"].tolist() == ["2008H1", "2008H2", "2009H1", "2009H1", "2009H2", "2010H1"]
    assert bank["x"].tolist() == [[30, 1]] * 6


def test_texts_keep_their_labels_and_come_once(script):
    put("hate-speech-and-offensive-language/data/labeled_data.csv", "class,tweet\n0,a\n1,b\n")
    put("Ethos-Hate-Speech-Dataset/ethos/ethos_data/Ethos_Dataset_Binary.csv", "comment;isHate\nc;0.5\nd;0.4\na;0\n")
    for name, text in {"train_text": "e\x85e\n", "train_labels": "1\n", "val_text": "f\n", "val_labels": "0\n"}.items():
        put(f"tweeteval/datasets/hate/{name}.txt", text)
    put("hate-speech-dataset/annotations_metadata.csv", "file_id,label\ng,hate\nh,noHate\ni,relation\n")
    for name in "ghi":
        put(f"hate-speech-dataset/all_files/{name}.txt", name)
    hate = built(script, "hate.parquet")
    assert list(hate.text) == [*"abcd", "e e", *"fgh"] and list(hate.label) == [1, 0] * 4

    for name, text in {"dvd.task.train": "1\tgood \n0\tbad\n", "toys.task.test": "1\tgood\n0\tdull\n"}.items():
        put(f"of-demo/data/mtl-dataset/{name}", text)
    assert built(script, "reviews.parquet").values.tolist() == [
        ["good", 1, "dvd"],
        ["bad", 0, "dvd"],
        ["dull", 0, "toys"],
    ]


def test_the_unseen_datasets(script):
    put("hillenbrand-vowel-clustering/data/hillenbrand-vowel-formatted.csv", "Index,ID,F4\r0,m01ae,3691\r1,g21uw,0")
    for site in ("amazon_cells", "imdb", "yelp"):
        put(f"ml.net.playground/sentiment labelled sentences/{site}_labelled.txt", f'"{site}  \t1\n')
    vowels, sentences = (built(script, name) for name in UNSEEN)
    assert vowels.fillna(-1).values.tolist() == [[3691, "ae", "men", "m01"], [-1, "uw", "girls", "g21"]]
    assert sentences.values.tolist()[1] == ['"imdb', 1, "imdb"]


def test_digits(script):
    h5py = pytest.importorskip("h5py")
    with h5py.File(put("JPDA/data/USPS_vs_MNIST.mat"), "w") as stored:
        stored.update(Xs=np.ones((2, 256)), Ys=[[1.0, 10.0]], Xt=np.zeros((1, 256)), Yt=[[4.0]])
    folder = "Domain-Adversarial-Training-of-Neural-Networks/mnist_m"
    put(f"{folder}/mnist_m_test_labels.txt", "a.png 7\na.png 2\n")
    Image.new("RGB", (32, 32), (9, 9, 9)).save(put(f"{folder}/mnist_m_test/a.png"))
    np.savetxt(put("Semion-Digits/semeion.txt"), np.hstack([np.ones((2, 256)), np.eye(10)[[5, 6]]]))
    arrays = built(script, "digits.npz")
    assert arrays["x"].shape == (7 + 1797, 256) and arrays["y"][:7].tolist() == [0, 9, 3, 7, 2, 5, 6]
    assert arrays["x"][:7].mean(axis=1).tolist() == [255, 255, 0, 9, 9, 255, 255]


def test_the_recipe_reads_what_the_script_builds_and_holds_out_evenly_spaced_domains(script):
    make_images("datasets/clones/Office_Caltech_DA_Dataset", "abcd", count=1)
    put("Office_Caltech_DA_Dataset/.git/objects/a.png")
    assert script.main(["--only", "OfficeCaltech"]) == 0
    suite, random = Path("datasets/suite"), np.random.default_rng(0)
    assert sorted(path.name for path in (suite / "OfficeCaltech").iterdir()) == list("abcd")
    domains = {"digits": 5, "gas": 8, "bearings": 4, "activities": 30, "electricity": 8, "defects": 12, "bank": 6}
    domains |= {"hate": 4, "reviews": 16, "heart": 4}
    for name in script.BUILDERS.keys() - {"PACS", "OfficeCaltech", "activity_windows.npz", *UNSEEN}:
        file = suite / name
        domain = np.arange(domains[file.stem]).repeat(10)
        y, x = np.arange(len(domain)) % 2, random.normal(size=(len(domain), 2))
        if file.suffix == ".npz":
            np.savez(file, x=x, y=y, domain=domain)
        elif file.suffix == ".parquet":
            pd.DataFrame({"text": [f"some words {row}" for row in x], "label": y, "domain": domain}).to_parquet(file)
        else:
            rows = pd.DataFrame({"hospital": domain, "disease": y, "chol": x[:, 0]})
            rows.assign(cp=1, restecg=1, slope=1, thal=1).to_csv(file, index=False)

    recipe = ROOT / "sweep/suite.toml"
    jobs = make_jobs(sweep_options({"recipe": recipe}))
    assert f"{len(jobs):,} jobs" in recipe.read_text() and "`suite.toml`" in (ROOT / "docs/sweeps.md").read_text()
    for name, count in domains.items():
        held_out = {job.test_envs[0] for job in jobs if job.dataset == name}
        assert held_out == set(np.linspace(0, count - 1, min(count, 6)).round()), name
    assert len({(job.dataset, job.shared.hparams.get("backbone")) for job in jobs}) == 13
    page = (ROOT / "docs/suite.md").read_text("utf-8")
    assert {f"{owner}/{name}" for name, (owner, _) in script.REPOSITORIES.items()} <= set(re.findall("`(.*?)`", page))
