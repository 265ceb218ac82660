"""The vectors of a dataset's texts, computed once for all runs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_drm.core.errors import note
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.networks.pretrained import skips_weights
from domainbed_drm.networks.text import text_encoder
from domainbed_drm.training.batches.array_cache import CachedArray

_TEXTS_AT_ONCE = 8192


def cached_vectors(
    hparams: Mapping[str, Any], texts: Sequence[str], cache_dir: Path, device: torch.device | str = "cpu"
) -> np.ndarray:
    """A row for each text. Under `architecture_only`, as in a dry run, they are zeros and nothing is written."""
    encoder, texts = text_encoder(hparams), list(texts)
    shape = (len(texts), encoder.n_outputs)
    if skips_weights() or not texts:
        return np.zeros(shape, np.float32)

    def compute() -> Iterator[np.ndarray]:
        pieces = [texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE)]
        cut = sum(map(encoder.count_cut, pieces))
        ending = f"; {cut:,} of them are cut short at {encoder.max_tokens} tokens" if cut else ""
        note("embedding %s texts with %s, once for all runs%s", f"{len(texts):,}", encoder.name, ending)
        return (encoder.embed(piece, device) for piece in pieces)

    return CachedArray(cache_dir / "features", [digest_of(texts), encoder.digest], shape, np.float32).get(compute)
