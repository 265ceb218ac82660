"""A digest follows what code does, and nothing else."""

import itertools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from domainbed_drm.core.plugins.code_digest import outline_of
from domainbed_drm.core.plugins.patches import has_patches
from domainbed_drm.core.plugins.sources import texts_digest
from helpers import ROOT

NUMBERS = itertools.count()


def code_digest(cls):
    return outline_of(cls).digest


def digest(source):
    file = Path(f"script{next(NUMBERS)}.py").absolute()
    file.write_text(source)
    return code_digest(runpy.run_path(str(file))["Mine"])


def reading(setup, expression):
    return f"{setup}\nclass Mine:\n    def update(self, x):\n        return {expression}\n"


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        ("", "x[:, :§]"),
        ("SIGMA = §", "[SIGMA for _ in x]"),
        ("class Cfg: pass\ncfg = Cfg()\ncfg.sigma = §", "cfg.sigma"),
        ("class Cfg: pass\ncfg = Cfg()\ncfg.sigma = §", "getattr(cfg, x)"),
        ("class cfg: sigma = §", "cfg.sigma"),
        ("class Cfg:\n    __slots__ = ['sigma']\ncfg = Cfg()\ncfg.sigma = §", "print(cfg)"),
        ("class Cfg(dict): __getattr__ = dict.__getitem__\ncfg = Cfg(sigma=§)", "cfg.sigma"),
        ("class Cfg(dict): __getattr__ = dict.__getitem__\ncfg = Cfg(sigma=§)", "print(cfg)"),
        ("import threading\nclass Cfg: pass\ncfg = Cfg()\ncfg.lock, cfg.s = threading.Lock(), §", "print(cfg)"),
        ("import collections\ncfg = collections.namedtuple('Cfg', 'sigma')(§)", "print(cfg)"),
        ("import dataclasses as d\n@d.dataclass\nclass C: s: list = d.field(default_factory=lambda: [§])", "C()"),
        ("import re\npattern = re.compile('a{§}')", "pattern.match(x)"),
        ("import types\ncfg = types.MappingProxyType({'sigma': §})", "cfg[x]"),
        ("import enum\nclass Level(enum.Enum): LOW = §", "Level[x]"),
        ("cfg = {'noise': {'sigma': §}}", "cfg['noise'].get('sigma')"),
        ("import numpy as np\nw = np.zeros(5000)\nw[2500] = §", "w @ x"),
        ("import torch\nw = torch.zeros(5000, dtype=torch.bfloat16)\nw[2500] = §", "w.to(x)"),
        ("import torch\nteacher = torch.nn.LayerNorm(3)\nteacher.bias.data[0] = §", "teacher(x)"),
        ("import pandas as pd\nframe = pd.DataFrame({'a': ['b', 'c'], 'w': [1, §]})", "frame.loc[x]"),
        ("def make(s): return lambda x: s * x\nnoise = make(§)", "noise(x)"),
        ("first, second = lambda: 1, lambda: §", "second()"),
        ("S = §\ndef noise(x, s=S): return s", "noise(x)"),
        ("import functools\nnoise = functools.partial(max, §)", "noise(x)"),
        ("import functools\n@functools.cache\ndef noise(): return §", "noise()"),
        ("import torch\n@torch.no_grad()\ndef noise(): return §", "noise()"),
        ("class Noise:\n    def __call__(self): return §\nnoise = Noise()", "noise()"),
        ("from domainbed_drm.core.hparams import at_least\ncheck = at_least(§)", "check(x)"),
    ],
)
def test_a_value_that_a_class_reads_counts(setup, expression, caplog):
    source = reading(setup, expression)
    ten, again, twenty = (digest(source.replace("§", n)) for n in ("10", "10", "20"))
    assert ten == again != twenty and not caplog.text


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        ("import argparse\nargs = argparse.Namespace(sigma=1, n_trials=§)", "args.sigma"),
        ("cfg = {'sigma': 1, 'n_trials': §}", "cfg['sigma']"),
        ("x = §", "x"),
        ("first, second = lambda: 1, lambda: §", "first()"),
        ("losses = [§]\ndef keep(x):\n    losses.append(x)", "keep(x)"),
    ],
)
def test_a_value_that_it_does_not_read_costs_nothing(setup, expression):
    assert len({digest(reading(setup, expression).replace("§", n)) for n in "12"}) == 1


SAMPLE = """
import enum, functools
from dataclasses import dataclass
from typing import NamedTuple

@dataclass(frozen=True)
class Config:
    sigma: float = 0.5

class Pair(NamedTuple):
    first: int = 1

class Mode(enum.Enum):
    ON = 1

cfg, names = Config(), {"b", "a"}

class Mine:
    width: int = 10
    DRAWS = {"a": lambda r: r.uniform(0, 1), "b": lambda r: 3}

    @functools.cached_property
    def label(self) -> str:
        return f"{self.width:>{cfg.sigma}} {self.width:.2f}{names!r}" "é"

    def update(self, x: Config, *, pair=Pair()):
        self.last = [own for own in x[:, :10] if Mode.ON]
        return print(cfg, super().update(x))
"""


def test_layout_and_place_cost_nothing():
    edited = "# A note.\n\n" + SAMPLE.replace("class Mine:\n", 'class Mine:\n    """Mine."""\n\n').replace('"a"', "'a'")
    edited = edited.replace("        self.last = [own ", '        """One step."""\n        self.last = [  # why\n own ')
    edited = edited.replace(", 1), ", ", 1),\n")
    assert digest(edited) == digest(SAMPLE)
    assert texts_digest({Path("a"): edited.encode()}) == texts_digest({Path("b"): SAMPLE.encode()})


@pytest.mark.parametrize("python", [sys.executable, *os.environ.get("OTHER_PYTHONS", "").split()])
def test_every_version_of_python_gives_these_digests(python):
    program = (
        SAMPLE
        + "from domainbed_drm.core.plugins import code_digest as c, sources as s\nprint(c.outline_of(Mine).digest[:8],"
    )
    program += f"s.texts_digest({{0: {SAMPLE.encode()!r}}})[:8])"
    Path("program.py").write_text(program, "utf-8")
    for words in (["program.py"], ["-c", program]):
        ended = subprocess.run([python, *words], capture_output=True, text=True, env={"PYTHONPATH": str(ROOT)})
        assert (ended.stdout.split(), ended.stderr) == (["0927268e", "bbda0891"], "")


def test_code_without_source_is_never_taken_for_other_code(caplog):
    def made(limit):
        exec(reading("", f"x[:, :{limit}]"), scope := {"__name__": "typed"})
        return code_digest(scope["Mine"])

    assert made(10) == made(10) != made(20)
    assert "the source of Mine.update can't be read" in caplog.text


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_class():
    file = Path("mine.py").absolute()
    file.write_text(reading("", "10"))
    old = runpy.run_path(str(file))["Mine"]
    file.write_text(reading("", "200"))
    assert code_digest(old) != code_digest(runpy.run_path(str(file))["Mine"])


@pytest.mark.parametrize(
    ("source", "patches"),
    [
        ("ERM.update = update", True),
        ("ERM.HPARAMS['lr'] = 1", True),
        ("ERM.HPARAMS.update(lr=1)", True),
        ("setattr(ERM, 'update', update)", True),
        ("done = [setattr(cls, 'update', update) for cls in (ERM, IRM)]", True),
        ("for cls in (ERM, IRM):\n    cls.update = update", True),
        ("torch.set_default_dtype(torch.float64)", True),
        ("def apply():\n    ERM.update = update\ndone = apply()", True),
        ("def into(f):\n    ERM.update = f\n@into\ndef update(): pass", True),
        ("sys.path.insert(0, 'lib')\nprint('loaded')\ntorch.manual_seed(0)\nwarnings.simplefilter('ignore')", False),
        ("class Mine(ERM): pass\nMine.WIDTH = 3\ndg.register_algorithm(Mine)", False),
        ("class Peak(Selector): pass\ndg.register_selector('peak')(Peak)", False),
        ("def step(loss):\n    loss.backward()\nSTEPS = {'plain': step}", False),
        ("cfg = Config()\ncfg.sigma = 1\ntable = {}\ntable['a'] = 1", False),
        ("def step(model):\n    model.steps += 1\nif __name__ == '__main__':\n    main()", False),
        ("def make():\n    class Mine(ERM): pass\n    register_algorithm(Mine)\nmake()", False),
    ],
)
def test_what_counts_as_a_patch(source, patches):
    assert has_patches({Path("plugin.py"): source.encode()}) == patches
