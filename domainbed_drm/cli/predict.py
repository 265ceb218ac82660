"""Classify images, or the rows of a table, with a trained model. Prints CSV."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, note
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec.options import JSON, PATH, Value
from domainbed_drm.core.spec.search import space_of
from domainbed_drm.core.variants import MIXTURES, SCOPES, TARGET_HEAD
from domainbed_drm.results.rendering.escaping import guard_formula

_CHANGEABLE = ("drm_selector", "drm_scope", "drm_gamma", "drm_group_size", "backbone_weights")


def _parser() -> Parser:
    parser = Parser("python -m domainbed_drm predict", __doc__)
    add = parser.add_argument
    add("inputs", nargs="+", type=PATH, metavar="IMAGE_OR_FOLDER_OR_TABLE", help="what to classify")
    add("--model", type=PATH, required=True, metavar="FILE", help="from fit, or from a run of ours or DomainBed's")
    add("--probabilities", action="store_true", help="add a column p_CLASS with each class's probability")
    add("--selector", dest="drm_selector", metavar="NAME", help="pem, csm, l2sm, nnm or a plugin's")
    add("--scope", dest="drm_scope", choices=SCOPES, help="batch needs images of one domain")
    gamma = Value(float, "a number of at least 0, or inf", lambda value: 0 <= value <= math.inf)
    add("--gamma", dest="drm_gamma", type=gamma, metavar="G", help="0 is uniform, and inf one head")
    add(
        "--adapt_to",
        type=PATH,
        metavar="PATH",
        help="first fit the model to this folder or table of one domain",
    )
    add(
        "--variant",
        choices=[*MIXTURES, TARGET_HEAD],
        help="of that fit (default: mix); target_head uses a table's label column where it is filled",
    )
    add("--hparams", type=JSON, metavar="JSON", help=f"any of {', '.join(_CHANGEABLE)}")
    parser.add_run_options("device", "plugin")
    return parser


def predict(argv: Sequence[str]) -> int:
    options = _parser().read(argv)
    load_plugins(options.plugin or ())
    flags = {name: value for name, value in vars(options).items() if name in _CHANGEABLE and value is not None}
    wanted = (options.hparams or {}) | flags
    if options.adapt_to and wanted.keys() - {"backbone_weights"}:
        raise InputError("--adapt_to replaces the selector, so it takes no selector, scope or gamma")
    if options.variant and not options.adapt_to:
        raise InputError("--variant needs --adapt_to")
    for path in filter(None, [*options.inputs, options.adapt_to]):
        if not os.path.exists(path):
            raise InputError(f"{path} doesn't exist")

    from domainbed_drm.runtime.device import choose_device
    from domainbed_drm.serving.model_file import model_of, read_model_file

    saved = read_model_file(options.model, "mix" if options.adapt_to else "")
    device = choose_device(options.device or "auto")
    changes = _changes(saved, wanted)
    if TARGET_HEAD in saved and changes.keys() - {"backbone_weights"}:
        raise InputError("this model has a head for its target, so it takes no selector, scope or gamma")
    model = model_of(saved, device, changes)
    if options.adapt_to:
        _adapt(model, options.adapt_to, options.variant or "mix", saved.get("label_column"))
    elif "drm_scope" in saved["model_hparams"] and TARGET_HEAD not in saved:
        _explain_choice(saved["model_hparams"] | changes, wanted)
    found = model.classify(options.inputs, probabilities=bool(options.probabilities))
    found = found.reset_index(allow_duplicates=True) if found.index.name else found
    guarded = found.map(lambda value: guard_formula(value) if isinstance(value, str) else value)
    guarded["class"] = guarded["class"].astype(str)  # or 0.5 would be printed as 0.500000
    header = [guard_formula(str(name)) for name in found.columns]
    guarded.to_csv(sys.stdout, header=header, index=False, float_format="%.6f", lineterminator="\n")
    return 0


def _adapt(model: Any, path: str, variant: str, label_column: str | None) -> None:
    try:
        if variant == TARGET_HEAD:
            model.adapt(path, variant, labels=label_column and model.preprocessing.labels_in(path, label_column))
            return
        weights, r2 = model.adapt(path, variant)
    except InputError as error:
        raise InputError(f"with --adapt_to {path}, {error}") from error
    named = [f"{source} {weight:.2f}" for source, weight in zip(model.sources, weights.tolist(), strict=True)]
    note("adapted to %s. Weights: %s. R² = %.2f.", path, ", ".join(named), r2)


def _explain_choice(hparams: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if float(hparams["drm_gamma"]) == 0:
        if wanted.keys() & {"drm_selector", "drm_scope"}:
            note("at γ = 0 all heads weigh alike, so a selector and a scope have no effect; see --gamma")
    elif hparams["drm_scope"] == "batch":
        note(
            "Transductive: each run of %d inputs chooses together, so they should be a mixed sample of one domain.",
            hparams["drm_group_size"],
        )


def _changes(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = saved["args"]["algorithm"]
    for name in wanted:
        if name not in _CHANGEABLE:
            raise InputError(f"{name} can't be changed after training; only {', '.join(_CHANGEABLE)} can")
        if name not in saved["model_hparams"]:
            raise InputError(f"{name} doesn't apply: this is a model of {algorithm}, which has no selector")
    if algorithm not in ALGORITHMS:
        return dict(wanted)
    checked = space_of(ALGORITHMS[algorithm], DatasetInfo("", ()), wanted).values()
    return {name: checked[name] for name in wanted}
