"""Run a study: print its table and draw its figure."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import unknown
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.core.spec.run_spec import SEED
from domainbed_drm.core.store.files import make_folder

STUDIES = ("counterexample", "bound", "mixture")


def study(argv: Sequence[str]) -> int:
    parser = Parser(prog="python -m domainbed_drm study", description=__doc__)
    add = parser.add_argument
    add("study", help="counterexample (the paper's Figure 1), bound (its Proposition 1 and Eq. 3) or mixture")
    add("--output_dir", "--figures", type=PATH, default="study_output", metavar="DIR", help="default: study_output")
    add("--seed", type=SEED, default=0, metavar="N", help="default: 0")
    options = parser.read(argv)
    if options.study not in STUDIES:
        raise unknown("study", options.study, STUDIES)
    folder = Path(options.output_dir)
    make_folder(folder)

    import torch

    from domainbed_drm.results.figures.plotting import save_figure
    from domainbed_drm.runtime.device import torch_settings

    with torch_settings(torch.device("cpu")):
        torch.set_num_threads(1)  # so that rounding doesn't depend on the machine's cores
        text, drawing = resolve_name(f"domainbed_drm.cli.study.{options.study}:run")(options.seed)
    print(text)
    save_figure(drawing, folder)
    say(f"Wrote {folder / drawing.name}.png and .pdf")
    return 0
