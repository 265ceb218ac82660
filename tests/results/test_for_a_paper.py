"""Tables that need no editing by hand, and a report that says what they show."""

import json
import lzma
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

from browser import in_a_browser
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.report.findings import findings_on
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from helpers import INLINE, TINY, make_images, unavailable
from made_up_runs import write_run

COLLECT = ["collect_results", "--input_dir", "sweep"]
USUAL = [*COLLECT, "--selection", "training_domain"]
BY_BATCH = {"name": "pem-batch", "family": "selector", "shown": True, "transductive": True}
BY_BATCH["settings"] = {"selector": "pem", "scope": "batch", "gamma": "inf"}
NLL = {"name": "nll", "higher_is_better": False, "is_fraction": False}


@pytest.fixture(autouse=True)
def sweep():
    """IRM is the best plain row on a, and ERM elsewhere and on average. DRM's pem-batch beats both everywhere.

    The oracle takes the last step, at which IRM is far ahead. IRM's nll is the lowest.
    """
    tests = {"ERM": [0.05, 0.7, 0.6], "IRM": [0.3, 0.5, 0.4], "DRM": [0.1, 0.2, 0.3]}
    for algorithm, by_domain in tests.items():
        for domain, test in enumerate(by_domain):
            for trial in range(3):
                first = {"": (0.9, test + 0.01 * trial * (algorithm == "ERM"))}
                last = {"": (0.1, 0.95 if algorithm == "IRM" else 0.1)}
                if algorithm == "DRM":
                    first["pem-batch"] = last["pem-batch"] = (0.9, 0.8)
                splits = [f"env{other}_out" for other in range(3)] + [f"env{domain}_in"]
                values = {name: {split: [1 + (algorithm != "IRM")] for split in splits} for name in first}
                extra = {"format_version": 2, "metrics": {"info": [NLL], "values": values}}
                extra["variant_info"] = [BY_BATCH] * (algorithm == "DRM")
                write_run([domain], [first, last], algorithm=algorithm, trial_seed=trial, extra=extra)


def bold_rows(text, mark):
    return {line.strip("| ").split()[0]: line.count(mark) for line in text.splitlines() if mark in line}


def test_the_best_of_each_group_is_bold(cli):
    plain, transductive = cli(*USUAL, "--format", "markdown").out.split("*Transductive*")
    assert bold_rows(plain, " **") == {"ERM": 3, "IRM": 1}
    assert "pem-batch" in transductive and "pem-batch" not in plain
    assert "**" not in transductive  # alone in its group
    assert bold_rows(cli(*USUAL, "--latex").out, r"\textbf") == {"ERM": 3, "IRM": 1}
    assert bold_rows(cli(*USUAL, "--latex", "--metric", "nll").out, r"\textbf") == {"IRM": 4}


def test_numbers_line_up_and_one_dataset_has_no_table_of_averages(cli):
    write_run([0], [(0.9, 1.0)], algorithm="Once")
    text = cli(*USUAL).out
    rows = [line for line in text.splitlines() if re.match(r"(ERM|IRM|DRM|Once)\b.*\d\.\d ", line)]
    assert len(rows) == 5 and len({line.index(".") for line in rows}) == 1
    assert "+/-" not in next(line for line in rows if line.startswith("Once")) and "Averages" not in text


def test_rows_are_chosen_ordered_and_renamed(cli, refused):
    flags = ["--rows", "DRM (pem-batch)", "IRM", "ERM", "--rename", "DRM (pem-batch)", "Ours & co"]
    assert re.findall(r"^(.*?)  +\d+\.\d", cli(*USUAL, *flags).out, re.M) == ["IRM", "ERM", "Ours & co *"]
    assert r"Ours \& co" in cli(*USUAL, *flags, "--fragment").out
    assert "of its own" in refused(*USUAL, "--rename", "ERM", "Same", "--rename", "IRM", "Same")
    assert "none of the rows" in refused(*USUAL, "--table", "selectors", "--rows", "ERM")
    assert "Did you mean IRM" in refused(*USUAL, "--rows", "IRMM")
    assert "lists every row" in refused(*USUAL, *flags, "--format", "csv")


def test_quoted_rows_are_chosen_like_any_other(cli):
    write_run([0], [(0.5, 0.5)], dataset="ColoredMNIST", domains=("+90%", "+80%", "-90%"), root="colored")
    flags = ["--input_dir", "colored", "--selection", "training_domain", "--quoted", "--rows", "ERM", "IRM (quoted)"]
    text = cli("collect_results", *flags, "--rename", "IRM (quoted)", "Theirs").out
    assert re.findall(r"^(.*?)  +\d+\.\d", text, re.M) == ["ERM", "Theirs"]


def summary(cli):
    return cli(*USUAL, "--table", "summary").out


def test_the_summary_names_a_winner_in_each_group(cli):
    assert re.search(r"ERM does best, with an average accuracy of 46.0. .* DRM \(pem-batch\) has", summary(cli))


def findings(**request):
    experiments = group_runs(*load_runs(["sweep"]), include_incomplete=False)
    return findings_on(experiments, "training_domain", Request(**request))


def test_the_verdict_rests_on_the_trials_that_all_rows_share(cli):
    for domain in range(3):
        write_run([domain], [(0.9, 1.0)], algorithm="IRM", trial_seed=3)  # which would put IRM ahead, at 55
    found = findings()
    assert "ERM does best" in found.sentences[0] and any("the 3 trials that every row" in c for c in found.caveats)
    assert re.search("ERM does best.* the 3 trials that every row", summary(cli))


def test_findings_call_a_tie_a_tie_and_pair_rows_as_compare_does(cli, refused):
    for trial, domain in product(range(3), range(3)):
        scores = {"": (0.9, 0.4601), "pem-batch": (0.9, 0.85)}
        write_run(
            [domain],
            [scores],
            algorithm="Other",
            trial_seed=trial,
            extra={"format_version": 2, "variant_info": [BY_BATCH]},
        )
    plain, transductive = findings(baseline="DRM").sentences
    assert "Other ties with ERM" in plain and "5.0 points better than DRM (pem-batch)" in transductive
    assert "Other ties with ERM" in summary(cli)
    assert "from DRM (pem-batch) *," in findings(baseline="DRM", baseline_variant="pem-batch").caption
    assert "no runs of DRN" in refused(*USUAL, "--baseline", "DRN", "--report", "report.html")


def test_a_fragment_goes_into_a_paper(cli, refused):
    assert "no cell" in refused(*COLLECT, "--fragment", "--selection", "leave_one_out")
    if not shutil.which("pdflatex"):
        unavailable("pdflatex isn't installed")
    fragment = cli(*COLLECT, "--fragment", "--rename", "IRM", "IRM, λ = 1").out
    assert fragment.count(r"\begin{tabular}") == 1 and "training-domain" in fragment
    Path("table.tex").write_text(fragment)
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\begin{table}\caption{Results}\input{table}\end{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL, check=True)


def test_the_report_opens_with_the_winner_of_the_chosen_rule_and_metric(cli):
    write_run([0], [(0.1, 0.1, 0.1)], algorithm="IRM", hparams_seed=1)
    cli(*COLLECT, "--report", "site/report.html")
    first, terms, caveats, _, oracle, _, nll = in_a_browser("""[
        shown('.finding'), shown('dfn'), shown('.caveats li'),
        choose('Oracle'), shown('.finding'), choose('nll'), shown('.finding'),
    ]""")
    assert len(first) == 2 and "ERM does best, with an average accuracy of 46.0" in first[0]
    assert "6.0 points better than IRM" in first[0] and "is +3.5 to +8.5" in first[0]
    assert "DRM (pem-batch) has an average accuracy of 80.0" in first[1]
    assert "pem-batch" in terms and any("unequal" in caveat for caveat in caveats)
    assert "IRM does best, with an average accuracy of 95.0" in oracle[0]
    assert "IRM does best, with an average nll of 1.000" in nll[0]


def test_reports_and_packs_name_no_local_path(cli):
    home = Path("home/a-user").absolute()
    make_images(home / "photos", count=5)
    (home / "mine.py").write_text("")
    flags = ["--datasets", f"folder:{home}/photos", "--plugin", home / "mine.py"]
    flags += ["--output_dir", home / "out", "--data_dir", home, "--cache_dir", "cache"]
    flags += ["--hparams", json.dumps({"backbone": "mlp", "image_size": 16}), "--algorithms", "ERM"]
    cli("sweep", "launch", *TINY[2:], *INLINE, *flags)
    (next((home / "out").glob("*/done"))).unlink()  # so that a warning names it
    assert "a-user" in next((home / "out").glob("*/results.jsonl")).read_text()
    flags = ["collect_results", "--selection", "oracle", "--input_dir"]
    table = cli(*flags, home.parent, "--report", "report.html", "--pack", "out.pack").out
    for text in (Path("report.html").read_text(), lzma.decompress(Path("out.pack").read_bytes()).decode()):
        assert "photos" in text and "a-user" not in text and str(Path.cwd()) not in text
    assert cli(*flags, "out.pack").out == table
