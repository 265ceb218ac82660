"""The commands of `python -m domainbed_drm.sweep` that act on a finished sweep's models."""

import sys
from collections.abc import Sequence

from domainbed_drm.cli.parsing import Parser, confirm
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import counted
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import SELECTORS
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.results.collect import collect
from domainbed_drm.results.selection.request import Request
from domainbed_drm.sweep.finished.evaluate import Evaluate, evaluation_options
from domainbed_drm.sweep.finished.saved_models import SweepModels
from domainbed_drm.sweep.preflight import size_text
from domainbed_drm.sweep.state.sweep_folder import SweepFolder


def evaluate(argv: Sequence[str]) -> int:
    about = (
        "Score a finished sweep's models with adapters, ensembles, or new selectors and metrics. Nothing is trained."
    )
    prog = "python -m domainbed_drm.sweep evaluate"
    early = Parser(prog, add_help=False)  # a plugin's launcher may bring flags of its own
    early.add_run_options("plugin")
    if plugins := early.parse_known_args(argv)[0].plugin:
        load_plugins(plugins)
    parser = Parser(prog, about)
    parser.add_options(evaluation_options())
    planned = Evaluate(vars(parser.read(argv)))
    if planned.options.dry_run:
        sys.stdout.writelines(planned.listing())
    elif planned.jobs and (counts := planned.run()):
        if counts.done and not counts.left:
            print(collect([planned.scored.path], Request(planned.wanted.selection[:1])))
            if SELECTORS.added():
                say("The new selectors' rows are in collect_results --table selectors.")
        counts.raise_if_unfinished()
    return 0


def trim(argv: Sequence[str]) -> int:
    about = "Remove the models that no cell of a table selects, under any rule. Records stay, and so do the tables."
    parser = Parser("python -m domainbed_drm.sweep trim", about)
    parser.add_argument("--output_dir", type=PATH, required=True, metavar="DIR", help="the sweep's folder")
    parser.switch("skip_confirmation", "don't ask first")
    parser.switch("dry_run", "list the files and remove none")
    options = parser.read(argv)
    models = SweepModels(SweepFolder.existing(options.output_dir))
    sizes = {file: file.stat().st_size for file in models.unselected()}
    if not sizes:
        say("There is no model to remove.")
        return 0
    for file, size in sizes.items():
        print(f"{file}  {size_text(size)}")
    kept = sum(map(len, models.files.values())) - len(sizes)
    say(
        f"{counted(len(sizes), 'model file')} to remove, of {size_text(sum(sizes.values()))}; {kept:,} stay. Adapters "
        "can still be scored afterwards, but --ensembles can't, nor models that another --select_by chooses."
    )
    if options.dry_run or not (options.skip_confirmation or confirm("Remove?")):
        say("Nothing was removed.")
        return 0
    for file in sizes:
        file.unlink(missing_ok=True)
    say(f"Removed {counted(len(sizes), 'model file')}.")
    return 0
