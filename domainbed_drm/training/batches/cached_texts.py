"""The vectors of a dataset's texts, computed once for all runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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

    def cached(compute: Callable[[], Iterable[np.ndarray]], shape: tuple[int, ...], dtype: type[Any]) -> np.ndarray:
        return CachedArray(cache_dir / "features", key, shape, dtype).get(compute)

    def embed() -> Iterable[np.ndarray]:
        note("embedding %s texts with %s, once for all runs", f"{len(texts):,}", encoder.name)
        return (encoder.embed(piece, device) for piece in pieces)

    key = [digest_of(texts), encoder.digest]
    pieces = [texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE)]
    cut = cached(lambda: [np.array([sum(map(encoder.count_cut, pieces))])], (1,), np.int64)
    encoder.note_cut(int(cut[0]), len(texts))
    return cached(embed, shape, np.float32)
