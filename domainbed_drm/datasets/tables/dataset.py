"""A table as a dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.base import DataCopy, FittedDataset, TensorDomain
from domainbed_drm.datasets.series import SeriesEncoding
from domainbed_drm.datasets.tables.encoding import TableEncoding, embedded
from domainbed_drm.datasets.tables.leaks import suspect_columns
from domainbed_drm.datasets.tables.own import Table, open_table
from domainbed_drm.networks.pretrained import skips_weights
from domainbed_drm.networks.text import text_encoder


class TableDomain(TensorDomain):
    def __init__(self, table: Table, domain: int):
        self.rows = table.rows_of(domain)
        super().__init__(
            torch.empty(len(self.rows), 0), torch.from_numpy(table.labels.codes[self.rows].astype(np.int64))
        )
        self.sample_groups = None if table.groups is None else table.groups[self.rows]
        self.encoding: TableEncoding | SeriesEncoding | None = None

    def to_input(self, stored: Tensor) -> Tensor:  # type: ignore[override]
        if self.encoding is None:
            raise InputError("a table has inputs only after fit_inputs, which a run calls with its training samples")
        if isinstance(self.encoding, SeriesEncoding):
            return stored
        return self.encoding.expanded(stored.reshape(-1, stored.shape[-1])).reshape(*stored.shape[:-1], -1)


def table_class(reference: str, options: Mapping[str, Any] | None = None) -> type[FittedDataset]:
    info, table = open_table(reference, options)

    class OwnTable(FittedDataset):
        ENVIRONMENTS, SMALL_IMAGES = list(info.domains), True
        INPUT_KIND, TIES = table.input_kind.name, table.ties
        datasets: Sequence[TableDomain]

        def __init__(self, root: str, test_envs: Sequence[int], hparams: Mapping[str, Any]):
            self.classes, self.hparams = list(table.labels.categories), hparams
            self.input_shape, self.num_classes = (len(table.inputs),), len(self.classes)
            self.datasets = [TableDomain(table, domain) for domain in range(len(info.domains))]

        def fit_inputs(self, training: Mapping[int, np.ndarray]) -> TableEncoding | SeriesEncoding:
            rows = np.sort(np.concatenate([self.datasets[domain].rows[own] for domain, own in training.items()]))
            if table.series is not None:
                scale = SeriesEncoding.fitted(table.series[rows], table.label_type)
                for domain in self.datasets:
                    domain.inputs, domain.encoding = torch.from_numpy(scale.scaled(table.series[domain.rows])), scale
                self.input_shape = table.series.shape[1:]
                return scale
            inputs, text_digest = dict(table.inputs), ""
            for name in table.of_kind("text"):
                encoder = text_encoder(self.hparams)
                inputs.update(embedded(name, inputs.pop(name), self.embed or encoder.embed))
                text_digest = "" if skips_weights() else encoder.digest
            encoding = TableEncoding.fitted(table, inputs, rows, text_digest)
            for domain in self.datasets:
                domain.inputs, domain.encoding = encoding.compact(inputs, domain.rows), encoding
            self.input_shape = (encoding.width,)
            return encoding

        @classmethod
        def identify_copy(cls, root: str, cache_dir: Path) -> DataCopy:
            return DataCopy(info.digest)

        @classmethod
        def find_leaks(cls, root: str, cache_dir: Path) -> list[str]:
            return suspect_columns(table)

    return OwnTable
