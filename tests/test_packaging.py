import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, finish, spawn


def run(*words, **options):
    subprocess.run([str(word) for word in words], check=True, capture_output=True, **options)


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_files_and_run_the_quickstart():
    for name in ("domainbed_drm", "algorithms", "sweep", "tests"):
        shutil.copytree(ROOT / name, f"checkout/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "checkout")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x"],
    ):
        run("git", *words, cwd="checkout")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "checkout")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
    ]
    run(*install, "--target", "wheel", *Path("dist").iterdir())
    run(*install, "--target", "git", f"git+{Path('checkout').absolute().as_uri()}")

    def files(root):
        return {path.relative_to(root) for path in Path(root, "domainbed_drm").rglob("*")}

    assert files("wheel") == files("git") == files("checkout")
    assert {path.name for path in Path("wheel").iterdir() if path.suffix != ".dist-info"} == {"bin", "domainbed_drm"}
    flags = ["launch", "--recipe", "quickstart", "--steps", 1, "--n_trials", 1, "--workers", 1]
    table = finish(spawn("domainbed_drm.sweep", *flags, env=os.environ | {"PYTHONPATH": os.path.abspath("wheel")})).out
    assert all(f"\n{row} " in table for row in ("ERM", "DRM_Residual (mix)", "DRM_Residual+target_head"))
    assert table.startswith("Dataset: PaintedDigits\n") and table.count("Dataset:") == 1 and "does best" in table

    from_git = {"env": os.environ | {"PYTHONPATH": os.path.abspath("git")}}
    run("git/bin/domainbed-drm-sweep", *flags, "--algorithms", "ERM", "--output_dir", "second", **from_git)
    assert len(list(Path("second").glob("*/done"))) == 3
    for script in Path("git/bin").iterdir():
        run(script, "--help", **from_git)


def test_wandbs_lower_bound_resumes_a_curve_offline():
    """Earlier releases ignore `resume` without a connection."""
    bound = re.search(r"wandb>=(\d+)\.(\d+)", (ROOT / "setup.cfg").read_text())
    assert (int(bound[1]), int(bound[2])) >= (0, 31)
