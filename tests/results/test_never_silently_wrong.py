"""Each of these once gave a wrong table, with exit status 0."""

import json
import random
import re
import shutil
import subprocess
import sys
import zlib
from itertools import product
from pathlib import Path

import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.results.figures.fonts import fonts_for
from domainbed_drm.results.figures.plotting import Drawing, panels
from helpers import INLINE, TINY, make_images, noise_image, outcome, run_folders, train, unavailable
from made_up_runs import write_run


def collected(cli, *flags, inputs=("sweep",)):
    return cli("collect_results", "--input_dir", *inputs, "--selection", "training_domain", *flags)


@pytest.mark.parametrize("kept", [slice(0, 2), slice(1, 3), slice(0, 0)])
def test_a_finished_run_that_has_lost_records_is_named_and_runs_again(cli, kept):
    launch = ["sweep", "launch", *TINY, *INLINE, "--algorithms", "ERM", "--steps", 3, "--checkpoint_freq", 1]
    cli(*launch)
    folder = run_folders()[0]
    whole, file = outcome(folder), folder / "results.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[kept]))
    result = collected(cli, "--format", "csv", inputs=["out"])
    assert folder.name in result.err and len(result.rows) == 2
    assert "About to run 1 job," in cli(*launch).err and outcome(folder) == whole
    assert (folder / "results.jsonl.cut").exists()

    file.write_bytes(file.read_bytes().rstrip().replace(b"\n", b" \r\n"))
    assert "About to run" not in cli(*launch).err


@pytest.mark.parametrize("second_name", ["mine.py", "renamed.py"])
def test_each_version_of_a_plugin_has_a_row(cli, second_name):
    for root, name, test in (("a", "mine.py", 0.1), ("b", second_name, 0.2)):
        write_run([0], [(0.5, test)], root=root, algorithm="Mine", extra={"plugins": {name: root * 64}})
    hooked = {"plugins": {"mine.py": "a" * 64, "hook.py": "c" * 64}}
    write_run([0], [(0.9, 0.3)], root="a", algorithm="Mine", hparams_seed=1, extra=hooked)
    write_run([0], [(0.5, 0.1)], root="a")
    for inputs in ("ab", "ba"):
        rows = collected(cli, "--format", "csv", "--table", "compare", inputs=inputs).rows
        assert {row["setting"]: round(float(row["mean"])) for row in rows} == {"code=aaaaaa": 20, "code=bbbbbb": 10}


def test_a_baseline_has_the_same_version_of_a_shared_plugin_or_a_note(cli):
    write_run([0], [(0.5, 0.1)], extra={"plugins": {"data.py": "a" * 64}})
    write_run([0], [(0.5, 0.8)], algorithm="Mine", extra={"plugins": {"data.py": "b" * 64, "mine.py": "c" * 64}})
    assert "Rows differ in their version of the plugin data.py" in collected(cli, "--table", "compare").out
    write_run([0], [(0.5, 0.8)], extra={"plugins": {"data.py": "b" * 64}})
    rows = collected(cli, "--table", "compare", "--format", "csv").rows
    assert [float(row["mean"]) for row in rows if row["algorithm"] == "Mine"] == [0]


def test_leave_one_out_takes_no_other_model_where_its_own_has_no_test_score(cli):
    for trial in (0, 1):
        write_run([0], [(0.9, 0.1), (0.5, None if trial else 0.2)], trial_seed=trial)  # as under --eval selected
        write_run([0], [(0.9, 0.3), (0.5, 0.3)], trial_seed=trial, hparams_seed=1)
        for other, (draw, best) in product((1, 2), enumerate((0.9, 0.6))):
            write_run([0, other], [(0.5, 0.5), (0.5, best)], trial_seed=trial, hparams_seed=draw)
    result = cli("collect_results", "--input_dir", "sweep", "--selection", "leave_one_out", "--format", "csv")
    assert result.rows == [] and "--eval selected scores the test only" in result.err


def test_unequal_searches_and_missing_cells_are_noted_under_the_averages_too(cli):
    for domain in range(3):
        write_run([domain], [(0.5, 0.1)], algorithm="IRM")
        for draw in range(2):
            write_run([domain], [(0.5, 0.2)], hparams_seed=draw)
        write_run([domain], [(0.5, 0.2)], dataset="Second")
    write_run([0], [(0.5, 0.8)], trial_seed=1)
    own, averages = collected(cli).out.split("Averages")
    for text in (own, averages, *(collected(cli, "--table", name).out for name in ("summary", "compare"))):
        assert "unequal, which favours the larger (ERM: 2 draws; IRM: 1 draw)" in text
    assert "Missing or unfinished" in averages
    assert {line.split()[-1] for text in (own, averages) for line in text.splitlines() if line[:4] == "ERM "} == {
        "20.0"
    }


def test_predictions_that_arent_finite_are_marked(cli):
    @dg.register_algorithm
    class Blind(ERM):
        def predict(self, x):
            return self.network(x) if self.training else self.network(x) * torch.nan

    @dg.register_adapter("broken")
    class Broken(dg.Adapter):
        def predict(self, x):
            return self.model.predict(x) * torch.inf

    Path("sweep").mkdir()
    train("sweep/blind", algorithm="Blind")
    train("sweep/adapted", adapters=("broken",))
    text = collected(cli).out
    assert [line.split()[0] for line in text.splitlines() if re.search(r"\d ! ", line)] == ["Blind", "ERM+broken"]
    assert "Some logits of predict in Blind on Debug28 weren't finite" in text


@pytest.mark.parametrize("method", ["update", "__init__"])
def test_a_plugin_that_exits_has_failed(cli, method):
    dg.register_algorithm(type("Quits", (ERM,), {method: lambda *_: sys.exit(0)}))
    assert "xit" in cli("train", "--dataset", "Debug28", "--algorithm", "Quits", expect=1).err
    assert not Path("train_output/done").exists()


def test_a_closed_output_is_no_crash():
    write_run([0], [(0.5, 0.1)])
    command = f"{sys.executable} -m domainbed_drm.collect_results --input_dir sweep --pack made.pack >&-"
    ended = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr and Path("made.pack").exists()


@pytest.mark.parametrize("seed", range(4))
def test_splitting_shuffling_doubling_or_packing_the_inputs_changes_no_cell(cli, seed):
    chance = random.Random(seed)
    for algorithm, test_envs, trial, draw in product("AB", ([0], [1], [2], [0, 1], [0, 2], [1, 2]), (0, 1), (0, 1)):
        for _ in range(chance.choice([0, 1, 1, 1, 1, 2])):  # some are missing, and some ran twice with other results
            steps = [[chance.randrange(4) / 4 for _ in range(3)] for _ in range(2)]
            extra = {"plugins": {"b.py": chance.choice("xxxy") * 64}} if algorithm == "B" else {}
            place = {"algorithm": algorithm, "trial_seed": trial, "hparams_seed": draw}
            write_run(test_envs, steps, done=chance.random() < 0.9, extra=extra, **place)

    def cells(*inputs):
        return json.loads(cli("collect_results", "--input_dir", *inputs, "--format", "json").out)

    for folder in run_folders("sweep"):
        for part in chance.sample("pqr", chance.choice([1, 1, 2])):
            shutil.copytree(folder, f"{part}/{chance.random():.9f}")
    cli("collect_results", "--input_dir", "q", "--pack", "q.pack")
    assert cells("p", "q", "r") == cells("r", "q.pack", "p") == cells("sweep", "q") == cells("sweep") != []


ON_PACS = ["--datasets", "PACS", "--algorithms", "ERM", "--test_envs", 0, "--holdout_fraction", 0.4]
ON_PACS += ["--hparams", '{"backbone": "mlp", "image_size": 28, "batch_size": 2}']


def test_a_run_is_tied_to_the_content_of_its_data(cli, refused, pacs):
    launch = ["sweep", "launch", *TINY[2:], *INLINE, *ON_PACS, "--data_dir"]
    table = cli(*launch, "data").out
    assert "Dataset: PACS (not the published copy)" in table and "6 images in photo (published: 1,670)" in table
    assert "1 done" in cli(*launch, shutil.copytree("data", "moved")).err
    assert "1 done" in cli(*launch, "nowhere").err

    noise_image(0).save("moved/PACS/photo/dog/more.png")
    for command in (
        [*launch, "moved"],
        [*launch, "moved", "--algorithms", "IRM", "--n_trials", 2],
        ["sweep", "evaluate", "--output_dir", "out", "--adapters", "t3a", "--data_dir", "moved"],
    ):
        assert "was made on another copy of PACS" in refused(*command)
    cli(*launch, "moved", "--output_dir", "other", "--algorithms", "IRM", "--n_trials", 2)
    result = collected(cli, "--format", "csv", inputs=["out", "other"])
    assert len({row["setting"] for row in result.rows if row["algorithm"] == "ERM"}) == 2
    assert "different copies of PACS" in result.err


def test_runs_that_recorded_no_copy_join_the_only_one(cli):
    def on_copy(digest, **args):
        write_run([0], [(0.5, 0.1)], extra={"format_version": 2, "data": {"digest": digest, "differences": []}}, **args)

    write_run([0], [(0.5, 0.3)], trial_seed=1)
    on_copy("a" * 32)
    assert [row["n_trials"] for row in collected(cli, "--format", "csv").rows] == ["2"]
    on_copy("b" * 32, algorithm="IRM")
    assert "IRM on Toy is left out" in collected(cli, "--table", "compare").out


def test_two_swapped_images_of_equal_size_are_noticed(refused, resnet18):
    for path, _, _ in make_images("data"):
        noise_image(len(path) + zlib.crc32(path.encode()) % 1000).save(Path("data", path), "BMP")
    hparams = {"backbone": resnet18, "freeze_backbone": True, "image_size": 32, "batch_size": 2}
    options = {"dataset": "folder:data", "hparams": hparams, "steps": 1, "checkpoint_freq": 1}
    train("before", **options)
    cat, dog = Path("data/a/cat/0.png"), Path("data/a/dog/0.png")
    cat.rename("aside"), dog.rename(cat), Path("aside").rename(dog)
    with pytest.raises(dg.InputError, match="another copy of data"):
        dg.train_run(output_dir="before", **options)
    train("after", **options)
    assert len(list(Path("cache/features").glob("*.array"))) == 3
    assert outcome("before")[0]["data"] != outcome("after")[0]["data"]


def test_an_image_in_two_domains_is_named(cli, pacs):
    check, launch = (
        ["check", "dataset", "PACS"],
        ["sweep", "launch", *TINY[2:], *ON_PACS, "--command_launcher", "dummy"],
    )
    assert "share" not in cli(*check, "--data_dir", "data").err
    original = next((pacs / "cartoon/dog").iterdir())
    shutil.copyfile(original, pacs / "sketch/house/copy.jpg")
    for command in (check, launch):
        err = cli(*command, "--data_dir", pacs.parent).err
        assert f"training would see test images: {original} = {pacs}/sketch/house/copy.jpg" in err


def test_chinese_names_are_drawn():
    if len(fonts_for("医")) < 2:
        unavailable("no Chinese font is installed")

    def drawn(name):
        figure, axes = panels(1, 1)
        axes[0, 0].set_xticks([0], [name])
        return Drawing("", "", figure).image("png")

    assert drawn("医院") != drawn("学校") and drawn("医院") == drawn("医院")
