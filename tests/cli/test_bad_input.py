"""Each mistake ends in status 2 and one message that names its cause, before any run starts."""

from pathlib import Path

import pytest

from helpers import TINY, finish, spawn

FOR_BOTH = [
    (["--algorithm", "drm"], "Did you mean DRM"),
    (["--dataset", "ColouredMNIST"], "Did you mean ColoredMNIST"),
    (["--step", "5"], "Did you mean --steps"),
    (["--hparams", '{"batchsize": 4}'], "Did you mean batch_size"),
    (["--hparams", '{"irm_lambda": 4}', "--algorithm", "ERM"], "irm_lambda"),
    (["--hparams", '{"drm_gamma": -1}', "--algorithm", "DRM"], "drm_gamma = -1"),
    (["--hparams", '{"drm_gamma": true}', "--algorithm", "DRM"], "drm_gamma = true"),
    (["--hparams", '{"drm_selector": "PEM"}', "--algorithm", "DRM"], "Did you mean pem"),
    (["--hparams", '{"drm_scope": "group"}', "--algorithm", "DRM"], "drm_scope"),
    (["--hparams", '{"drm_gamma_grid": [0]}', "--algorithm", "DRM"], "drm_gamma_grid"),
    (["--hparams", '{"lr": "1e-3"}'], "lr must be a number"),
    (["--hparams", '{"lr": NaN}'], "lr must be a number"),
    (["--hparams", '{"lr": 0}'], "must be above 0"),
    (["--hparams", '{"batch_size": 2.5}'], "whole number"),
    (["--hparams", '{"resnet18": 1}'], "true or false"),
    (["--hparams", '{"backbone": "timm/hf-hub:someone/model"}'], "timm/NAME"),
    (["--hparams", "{'lr': 1}"], "isn't valid JSON"),
    (["--hparams", '{"lr": 1, "lr": 2}'], "given twice"),
    (["--hparams", "[1]"], "JSON object"),
    (["--hparams", '{"batch_size": 1}', "--algorithm", "IRM"], "IRM needs a batch_size of at least 2"),
    (["--hparams", '{"batch_size": 1}', "--algorithm", "CORAL"], "CORAL needs a batch_size"),
    (["--hparams", '{"batch_size": 1}', "--algorithm", "DRM_CORAL"], "DRM_CORAL needs a batch_size"),
    (["--hparams", '{"resnet18": true, "resnet50_augmix": true}'], "contradict"),
    (["--hparams", '{"resnet18": true, "backbone": "timm/resnet34"}'], "contradicts"),
    (["--hparams", '{"freeze_backbone": true, "backbone": "mlp"}'], "needs a pretrained backbone"),
    (["--hparams", '{"image_size": 64}'], "image_size doesn't apply"),
    (["--holdout_fraction", "20"], "--holdout_fraction: must be a fraction"),
    (["--holdout_fraction", "0.01", "--dataset", "Debug28"], "Debug28 has 3 domains too small to split"),
    (["--hparams", '{"optimizer": "Adam"}'], 'must be one of "adam", "adamw", "sgd"'),
    (["--hooks", "SMA"], "Did you mean sma"),
    (["--adapters", "sma"], "unknown adapter 'sma'"),
    (["--hparams", '{"sma_start": 5}'], "sma_start"),
    (["--hparams", '{"t3a_supports": 0}', "--adapters", "t3a"], "t3a_supports = 0"),
    (["--steps", "0"], "--steps"),
    (["--task", "domain_adaptation"], "--uda_holdout_fraction"),
    (["--device", "cuda:99"], "CUDA device"),
    (["--dataset", "ColoredMNIST", "--data_dir", "nowhere"], "python -m domainbed_drm download MNIST --data_dir"),
    (["--dataset", "PACS", "--data_dir", "nowhere"], "python -m domainbed_drm download PACS --data_dir"),
    (["--dataset", "folder:nowhere"], "nowhere: No such file"),
    (["--plugin", "nowhere.py"], "nowhere.py doesn't exist"),
    (["--output_dir", "/dev/null/out"], "can't write to the output folder"),
    (["--output_dir", "/proc/out"], "can't write to the output folder"),
]


@pytest.mark.parametrize(("words", "cause"), FOR_BOTH, ids=[cause for _, cause in FOR_BOTH])
def test_train_and_launch(refused, words, cause):
    assert cause in refused("train", "--dataset", "Debug28", *words)
    plural = [f"{word}s" if word in ("--algorithm", "--dataset") else word for word in words]
    assert cause in refused("sweep", "launch", *TINY, *plural)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train", "--test_envs", "3"], "out of range: ColoredDigits has 0 = +90%"),
        (["train", "--test_envs", "-1"], "out of range"),
        (["train", "--test_envs", "0", "1", "2"], "no source"),
        (["train", "--test_envs", "0", "0"], "twice"),
        (["sweep", "lunch"], "Did you mean launch"),
        (["sweep", "launch"], "--output_dir is required"),
        (["sweep", "launch", *TINY, "--command_launcher", "multigpu"], "Did you mean multi_gpu"),
        (["sweep", "launch", *TINY, "--command_launcher", "multi_gpu"], "no GPU"),
        (["sweep", "launch", *TINY, "--n_hparams_from", "1"], "must be below"),
        (["sweep", "launch", *TINY, "--n_trials", "1000000000"], "the limit is 200,000"),
        (["sweep", "launch", *TINY, "--single_source"], "contradicts"),
        (["sweep", "launch", *TINY, "--no_single_test_envs", "--eval", "selected"], "--single_test_envs"),
        (["sweep", "launch", *TINY, "--no-skip-confirmation"], "no terminal"),
        (["sweep", "launch", "--recipe", "nowhere.toml"], "can't read the recipe"),
        (["sweep", "status", "--output_dir", "nowhere"], "doesn't exist"),
        (["sweep", "status", "--output_dir", "."], "holds no sweep"),
        (["collect_results", "--input_dir", "nowhere"], "can't read the input folder nowhere"),
        (["collect_results", "--input_dir", "."], "has no records"),
        (["collect_results", "--input_dir", ".", "--latex", "--format", "csv"], "contradicts"),
        (["download", "pacs"], "Did you mean PACS"),
        (["list", "algorithm"], "Did you mean algorithms"),
    ],
)
def test_other_commands(refused, words, cause):
    assert cause in refused(*words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n_trails = 2", "Did you mean n_trials"),
        ("datasets = [", "isn't valid TOML"),
        ('single_test_envs = "yes"', "true or false"),
        ("steps = true", "steps must be"),
        ("steps = 2.5", "whole number"),
        ("holdout_fraction = 20", "must be a fraction"),
        ("algorithms = []", "is empty"),
        ("format_version = 4", "upgrade"),
        ("#" * 2**21, "limit of 1 MB"),
    ],
    ids=range(9),
)
def test_recipes(refused, text, cause):
    Path("recipe.toml").write_text(text)
    message = refused("sweep", "launch", "--recipe", "recipe.toml", "--output_dir", "out")
    assert cause in message
    assert "recipe.toml" in message


@pytest.mark.parametrize("module", ["train", "sweep", "collect_results"])
def test_as_a_real_process(module):
    assert finish(spawn(f"domainbed_drm.{module}", "--nonsense"), expect=2).err.count("\n") == 1
