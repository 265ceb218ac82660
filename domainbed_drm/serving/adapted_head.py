"""`target_head` for a saved model: the user's labels, the fit, and a sentence on what it did."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.adapters.heads.blocks import UNKNOWN, Block
from domainbed_drm.adapters.heads.formulas import Head, fitted_samples, shift_of, target_head, trust_in_clusters
from domainbed_drm.adapters.heads.readout import check_readable, has_heads, read, read_target, weighed
from domainbed_drm.adapters.heads.summary import Summary
from domainbed_drm.algorithms.base import Trainable, evaluating
from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.runtime.fingerprints import checksum

_CLEAR_TRUST = 1.0  # the clusters then count as much as the model


def head_checksum(algorithm: Trainable) -> int:
    """It shows whether a summary of the sources is still that of this model."""
    return checksum([checksum(layer.weight.float()) for layer in algorithm.output_layers()])


@torch.inference_mode(False)  # labels are fitted by gradients
def fit_head(
    algorithm: Trainable, saved: Mapping[str, Any], batches: Iterable[Tensor], labels: Any
) -> tuple[dict[str, Any], str]:
    """The head as a model file holds it, and the sentence."""
    check_readable(algorithm)
    if "source_summary" not in saved or saved["head_checksum"] != head_checksum(algorithm):
        raise InputError(
            "target_head needs statistics of the model's sources. Older models have none, nor have those of a run "
            "without --adapters target_head, and further training outdates them. Train the model again with fit"
        )
    sources, known = Summary(**saved["source_summary"]), None if labels is None else _indices(labels, saved["classes"])
    with evaluating(algorithm):
        weights, blocks = read_target(algorithm, batches)
    sizes = [len(block.z) for block in blocks]
    if known is not None:
        if len(known) != sum(sizes):
            given = f"{counted(len(known), 'label')} for {counted(sum(sizes), 'input')}"
            raise InputError(f"there are {given}; give one for each, and None where it is unknown")
        blocks = [block._replace(labels=own) for block, own in zip(blocks, known.split(sizes), strict=True)]
    target = fitted_samples([block.finite() for block in blocks])
    if not len(target.z):
        raise InputError("adapt needs at least one input that gives finite logits")
    head = target_head(sources, target)
    return {"weights": weights, "head": head._asdict()}, _what_was_done(sources, target, head, has_heads(algorithm))


def predict_with_head(algorithm: Trainable, fitted: Mapping[str, Any], x: Tensor) -> tuple[Tensor, Tensor]:
    """As `predict_with_weights`."""
    z, logits, _ = weighed(read(algorithm, x), fitted["weights"])
    weights = fitted["weights"][:, None].expand(-1, len(x)) if has_heads(algorithm) else torch.empty(0, len(x))
    return Head(**fitted["head"])(z, logits).to(x.device), weights


def _indices(labels: Any, classes: Sequence[str]) -> Tensor:
    import pandas as pd

    from domainbed_drm.datasets.tables.cells import as_known, as_names

    if not pd.api.types.is_list_like(labels) or isinstance(labels, Mapping | set) or getattr(labels, "ndim", 1) != 1:
        raise InputError("labels must be a list with one for each input, and None where it is unknown")
    column = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels), dtype=object, name="labels")
    places = {name: place for place, name in enumerate(classes)}
    spellings = zip(as_names(column, as_written=True), as_known(column, classes, (), is_exact=True), strict=True)
    names = [written if written in places else known for written, known in spellings]  # a class may be called NA
    if others := sorted({name for name in names if isinstance(name, str)} - places.keys()):
        raise InputError(f"the labels include {abridged(others)}, but the model's classes are {abridged(classes, 10)}")
    return torch.tensor([places.get(name, UNKNOWN) for name in names], dtype=torch.long)


def _what_was_done(sources: Summary, target: Block, head: Head, is_mixed: bool) -> str:
    shift, labels = shift_of(sources, target), len(target.labelled().z)
    trust, inputs = trust_in_clusters(sources, shift), counted(len(target.z), "input")
    steps = ["weighed the sources' heads by mix"] * is_mixed
    steps += [f"fitted a head to {counted(labels, 'label')}"] * bool(labels)
    if trust >= _CLEAR_TRUST:
        steps.append(f"followed the clusters of {inputs}, since they are new and the sources' classes are separate")
    else:
        is_for_overlap = sources.separation**3 < shift.novelty
        reason = "the sources' classes overlap" if is_for_overlap else "no clear shift from the sources shows"
        steps.append(f"gave the clusters of {inputs} {'reduced' if trust else 'no'} weight, since {reason}")
    done = " and ".join(filter(None, [", ".join(steps[:-1]), steps[-1]]))
    measures = f"separation {sources.separation:.2f} and novelty {shift.novelty:.2f}, each from 0 to 1"
    changed = int((head(target.z, target.logits).argmax(dim=1) != target.logits.argmax(dim=1)).sum())
    effect = f"{'After mix, that' if is_mixed else 'That'} changed the likeliest class of {counted(changed, 'input')}."
    advice = "" if labels or trust >= _CLEAR_TRUST else " Labels of this domain could change more."
    return f"target_head {done} ({measures}). {effect}{advice}"
