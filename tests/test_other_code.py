"""A result belongs to the code that made it."""

import importlib
import shutil
from pathlib import Path

import pytest

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from helpers import INLINE, ROOT, TINY, records, run_folders, status_counts

ONE = {"dataset": "Debug28", "steps": 2, "hparams": {"backbone": "mlp"}}
HEAD = "import domainbed_drm as dg\nfrom domainbed_drm.algorithms import ERM, Selector\n"
MINE = """
@dg.register_algorithm
class Mine(ERM):
    def update(self, minibatches, unlabeled=None):
        {}
        return super().update(minibatches) | {{"mark": mark}}
"""
METRIC = """
@dg.register_metric("constant")
class Constant(dg.Metric):
    def compute(self, predictions):
        return 0.25
"""
SELECTOR = """
@dg.register_selector("peak")
class Peak(Selector):
    def forward(self, features, head_logits):
        return head_logits.amax(dim=2).abs() + 0.25
"""
BACKBONE = """
import torch

@dg.register_backbone("means")
class Means(torch.nn.Module):
    def __init__(self, input_shape):
        super().__init__()

    def forward(self, x):
        return x.mean(dim=(2, 3)) ** 2
"""


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    write(name, Path(name).read_text().replace(old, new))


def mark(**options):
    return dg.train_run(**{"algorithm": "Mine", **ONE, **options}).records.mark.tolist()[-1]


def rows(cli, *words, folder="out"):
    found = cli("collect_results", "--input_dir", folder, "--format", "csv", "--selection", "training_domain", *words)
    return {(row["algorithm"], row["variant"], row["setting"]) for row in found.rows}


@pytest.fixture
def launch():
    write("mine.py", HEAD + "from helper import MARK\n" + MINE.format("mark = MARK"))
    write("helper.py", "MARK = 1.0")
    return ["sweep", "launch", *TINY, *INLINE, "--test_envs", 0, "--plugin", "mine.py", "--algorithms", "ERM", "Mine"]


@pytest.mark.parametrize(
    ("files", "plugin"),
    [
        ({"mine.py": MINE.format("mark = 1.0")}, "mine.py"),
        ({"mine.py": "import a\n" + MINE.format("mark = a.b.M"), "a.py": "import b", "b.py": "M = 1.0"}, "mine.py"),
        ({"mine.py": MINE.format("from lib.late import mark"), "lib/late.py": "mark = 1.0"}, "mine.py"),
        ({"pk/__init__.py": MINE.format("from . import late; mark = late.M"), "pk/late.py": "M = 1.0"}, "pk"),
        ({"mine.py": "a = __import__('A'.lower())\n" + MINE.format("mark = a.M"), "a.py": "M = 1.0"}, "mine.py"),
        (
            {
                "mine.py": "import sys; sys.path.append('far'); from away import M\n" + MINE.format("mark = M"),
                "far/away.py": "M = 1.0",
            },
            "mine.py",
        ),
    ],
)
def test_one_process_runs_an_edited_plugin_and_never_gives_the_old_result(files, plugin):
    for name, text in files.items():
        write(name, HEAD + text)
    assert mark(plugin=plugin, output_dir="a") == 1
    edit([*files][-1], "1.0", "2.0")
    assert mark(plugin=plugin, output_dir="b") == 2
    with pytest.raises(dg.InputError, match=r"1 run of other code \(algorithm:Mine\).*keep.*redo"):
        mark(plugin=plugin, output_dir="a")
    write("a/notes.txt", "mine")
    assert mark(plugin=plugin, output_dir="a", other_code="redo") == 2 and Path("a/notes.txt").exists()
    edit([*files][-1], "2.0", "1.0")
    assert mark(plugin=plugin, output_dir="b", other_code="redo") == 1


def test_an_installed_plugin_follows_its_own_package_and_no_other(monkeypatch):
    write("site-packages/other.py", "WIDTH = 1")
    write("site-packages/pk/__init__.py", "")
    write("site-packages/pk/plugin.py", HEAD + "import other\n" + MINE.format("from pk.late import mark"))
    write("site-packages/pk/late.py", "mark = 1.0")
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    assert mark(plugin="pk.plugin") == 1
    edit("site-packages/other.py", "1", "2")
    assert mark(plugin="pk.plugin") == 1
    edit("site-packages/pk/late.py", "1.0", "2.0")
    assert mark(plugin="pk.plugin", other_code="redo") == 2


def test_a_class_in_memory_follows_its_values_and_keeps_its_runs(cli):
    class Config:
        sigma = 1.0

    cfg = Config()

    class Mine(ERM):
        def update(self, minibatches, unlabeled=None):
            return super().update(minibatches) | {"mark": cfg.sigma}

    assert mark(algorithm=Mine) == mark(algorithm=Mine) == 1
    cfg.sigma = 2.0
    with pytest.raises(dg.InputError, match="other code"):
        mark(algorithm=Mine)
    dg.train_run(algorithm=Mine, other_code="keep", **ONE)
    (kept,) = run_folders("train_output")
    assert [records(folder)[0]["mark"] for folder in (kept, "train_output")] == [1, 2]
    assert len(rows(cli, folder="train_output")) == 2


def test_a_class_in_memory_follows_a_module_that_it_imports_as_it_runs(monkeypatch):
    write("late.py", "mark = 1.0")
    write("notebook.py", HEAD + MINE.format("from late import mark"))
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("notebook")
    assert mark() == mark() == 1
    edit("late.py", "1.0", "2.0")
    assert mark(other_code="redo") == 2


def test_a_paused_run_does_not_resume_with_other_code(launch):
    mark(plugin="mine.py", pause_at=0)
    edit("helper.py", "1.0", "2.0")
    with pytest.raises(dg.InputError, match="other code"):
        mark(plugin="mine.py")


@pytest.mark.parametrize("more", [[], ["--n_trials", 2], ["--n_hparams_from", 1, "--n_hparams", 2]])
def test_a_launch_on_runs_of_other_code_is_refused(cli, refused, launch, more):
    cli(*launch)
    edit("helper.py", "1.0", "2.0")
    assert "out holds 1 run of other code (algorithm:Mine)" in refused(*launch, *more)
    assert status_counts(cli) == {"done": 2}


def test_keeping_gives_a_row_to_each_version_and_redoing_one(cli, launch):
    cli(*launch)
    edit("helper.py", "1.0", "2.0")
    assert "kept as a row" in cli(*launch, "--other_code", "keep", "--dry_run").err and len(run_folders()) == 2
    assert "About to run 3 jobs" in cli(*launch, "--other_code", "keep", "--n_trials", 2).err
    assert sorted((name, bool(setting)) for name, _, setting in rows(cli)) == [("ERM", 0), ("Mine", 1), ("Mine", 1)]
    edit("helper.py", "2.0", "1.0")
    cli(*launch, "--other_code", "redo")
    assert sorted(records(folder)[0].get("mark", 0) for folder in run_folders()) == [0, 0, 1]
    assert rows(cli) == {("ERM", "", ""), ("Mine", "", "")}


def test_comments_a_move_and_another_class_cost_nothing(cli, launch):
    cli(*launch)
    edit("helper.py", "MARK = 1.0", '"""Values."""\n\nMARK = (\n    1.0  # tuned\n)\n')
    write("moved/renamed.py", Path("mine.py").read_text() + "@dg.register_algorithm\nclass Other(ERM): pass\n" + METRIC)
    shutil.move("helper.py", "moved")
    Path("mine.py").unlink()
    launch[launch.index("mine.py")] = "moved/renamed.py"
    assert "2 done" in cli(*launch, "--n_trials", 2).err
    assert rows(cli) == {("ERM", "", ""), ("Mine", "", "")}


@pytest.mark.parametrize("order", [1, -1])
def test_a_plugin_that_another_imports_keeps_its_digest_and_spares_erm(order):
    write("mine.py", HEAD + MINE.format("mark = 1.0"))
    write("child.py", HEAD + "from mine import Mine\n@dg.register_algorithm\nclass Child(Mine): pass")
    files = ["mine.py", "child.py"][::order]
    for name in ("ERM", "Mine", "Child"):
        dg.train_run(algorithm=name, plugin=files, output_dir=name, **ONE)
    edit("child.py", "pass", "pass\nWIDTH = 2")
    assert mark(plugin=files, output_dir="Mine") == 1 and records("ERM")[0]["plugins"] == {}
    with pytest.raises(dg.InputError, match="algorithm:Child"):
        mark(algorithm="Child", output_dir="Child")


def test_an_edit_in_mid_sweep_reaches_neither_a_workers_numbers_nor_its_digest(cli, refused):
    write("mine.py", HEAD + MINE.format("Path('late.py').write_text('mark = 2.0'); from late import mark"))
    edit("mine.py", "import domainbed_drm as dg", "from pathlib import Path\nimport domainbed_drm as dg")
    write("late.py", "mark = 1.0")
    launch = ["sweep", "launch", *TINY, "--plugin", "mine.py", "--algorithms", "Mine", "--workers", 1]
    cli(*launch)
    assert [records(folder)[0]["mark"] for folder in run_folders()] == [1] * 3
    assert "3 runs of other code" in refused(*launch)
    edit("late.py", "2.0", "1.0")
    assert "3 done" in cli(*launch).err


def test_an_edited_metric_splits_no_row_and_its_versions_are_never_averaged(cli, refused, launch):
    write("mine.py", Path("mine.py").read_text() + METRIC)
    cli(*launch)
    edit("mine.py", "0.25", "0.5")
    assert "another version of metric:constant" in cli(*launch, "--n_trials", 2).err
    assert rows(cli) == {("ERM", "", ""), ("Mine", "", "")}
    assert "2 versions of the metric" in refused("collect_results", "--input_dir", "out", "--metric", "constant")


def test_an_edited_selector_splits_only_its_own_variants(cli, refused, launch):
    write("mine.py", HEAD + SELECTOR)
    launch[-1] = "DRM"
    cli(*launch)
    edit("mine.py", "0.25", "0.5")
    assert "1 run of other code (selector:peak)" in refused(*launch)
    cli(*launch, "--other_code", "keep")
    found = rows(cli)
    assert {setting for _, _, setting in found} == {""}
    names = [variant.partition(" [")[0] for _, variant, _ in found]
    assert (names.count("peak-batch"), names.count("csm-batch"), names.count("auto-batch")) == (2, 1, 2)


def test_a_plugin_that_patches_is_not_merged_with_runs_without_it(cli, refused, launch, monkeypatch):
    monkeypatch.setattr(ERM, "update", ERM.update)
    launch.pop()
    cli(*launch)
    write("patch.py", HEAD + METRIC + "update = ERM.update\nERM.update = lambda *a: update(*a) | {'mark': 1.0}")
    launch += ["--plugin", "patch.py"]
    assert "other code (patches:all)" in refused(*launch)
    cli(*launch, "--other_code", "keep")
    assert len(rows(cli)) == 2
    edit("patch.py", "1.0", "2.0")
    assert "restart Python" in refused(*launch)


def test_an_edited_backbone_gets_new_features(pacs):
    write("net.py", HEAD + BACKBONE)
    options = {"dataset": "PACS", "data_dir": "data", "steps": 1, "plugin": "net.py", "loader_workers": 0}
    options["hparams"] = {"backbone": "means", "freeze_backbone": True, "image_size": 32}
    losses = [dg.train_run(output_dir="a", **options).records.loss[0]]
    edit("net.py", "** 2", "** 2  # squares")
    losses.append(dg.train_run(output_dir="b", **options).records.loss[0])
    assert len([*Path("cache/features").glob("*.array")]) == 4
    edit("net.py", "** 2", "** 3")
    losses.append(dg.train_run(output_dir="c", **options).records.loss[0])
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("hparam", ["'means'", "'mlp', lambda r: r.choice(['mlp', 'means'])"])
def test_a_backbone_counts_where_an_algorithm_names_or_draws_it(hparam):
    write("net.py", HEAD + BACKBONE)
    write("mine.py", HEAD + MINE.format("mark = 1.0") + f"    HPARAMS = {{'backbone': dg.Hparam({hparam})}}")
    options = {"plugin": ["net.py", "mine.py"], "hparams": {}}
    mark(**options)
    mark(plugin=options["plugin"], output_dir="without")
    edit("net.py", "** 2", "** 3")
    assert mark(plugin=options["plugin"], output_dir="without") == 1
    with pytest.raises(dg.InputError, match="backbone:means"):
        mark(**options)


def test_a_helper_that_was_imported_before_its_edit_runs_as_its_file_says(launch, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("helper")
    edit("helper.py", "1.0", "2.0")
    assert mark(plugin="mine.py") == 2


@pytest.mark.parametrize("version", "12")
def test_a_stored_sweep_pools_with_its_further_runs_unless_its_plugin_has_changed(cli, refused, version):
    shutil.copytree(ROOT / "tests/stored" / version, ".", dirs_exist_ok=True)
    shutil.copy(ROOT / "datasets/rotated_moons.py", ".")
    launch = ["sweep", "launch", "--recipe", "recipe.toml", "--plugin", "rotated_moons.py", *INLINE]
    original = Path("rotated_moons.py").read_text()
    write("rotated_moons.py", original + "EDITED = True")
    assert "2 runs of other code (rotated_moons.py)" in refused(*launch)
    write("rotated_moons.py", original)
    cli(*launch)
    assert {setting for _, _, setting in rows(cli)} == {""}


def test_trim_and_evaluate_tell_the_versions_models_apart(cli, launch):
    cli(*launch)
    edit("mine.py", "super().update(minibatches)", "super().update(minibatches[:1])")
    cli(*launch, "--other_code", "keep")
    cli("sweep", "trim", "--output_dir", "out", "--skip_confirmation")
    assert [(folder / "model.pkl").exists() for folder in run_folders()] == [True] * 3
    result = cli("sweep", "evaluate", "--output_dir", "out", "--adapters", "t3a", *INLINE)
    assert "left out Mine on Debug28 [code=" in result.err
    assert sorted(name for name, variant, _ in rows(cli) if variant == "t3a") == ["ERM", "Mine"]


def test_a_metrics_old_numbers_are_not_shown_for_its_new_code():
    write("metric.py", HEAD + METRIC)
    assert dg.train_run(plugin="metric.py", **ONE).table(metric="constant")["mean"][0] == 25
    edit("metric.py", "0.25", "0.5")
    with pytest.raises(dg.InputError, match="2 versions of the metric constant"):
        dg.train_run(plugin="metric.py", **ONE).table(metric="constant")


def test_a_released_sweep_with_a_metric_and_a_setting_goes_on(cli):
    shutil.copytree(ROOT / "tests/stored/2/plugins", ".", dirs_exist_ok=True)
    flags = ["--algorithms", "ERM", "Mine", "--test_envs", 0, "--plugin", "mine.txt", "--plugin", "metric.txt"]
    assert "2 done" in cli("sweep", "launch", *TINY, *INLINE, *flags, "--n_trials", 2).err
    assert rows(cli, "--metric", "constant") == {("ERM", "", ""), ("Mine", "", "")}
