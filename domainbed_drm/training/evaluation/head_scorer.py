"""Scores all of a run's adapters that fit a head, from one pass over each split."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from torch import Tensor

from domainbed_drm.adapters.heads.methods import HeadAdapter
from domainbed_drm.adapters.heads.readout import SourceSample, has_heads, read_sources, read_target, with_labelled
from domainbed_drm.algorithms.base import Trainable, evaluating
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.registry import ADAPTERS
from domainbed_drm.core.variants import adapter_rows
from domainbed_drm.training.batches.splits import Split
from domainbed_drm.training.evaluation.scorers import AdapterScorer, Scorer
from domainbed_drm.training.evaluation.split_reader import SplitReader
from domainbed_drm.training.evaluation.tally import Scores


def fits_a_head(adapter: str) -> bool:
    return issubclass(ADAPTERS[adapter], HeadAdapter)


def shares_a_pass(adapter: str) -> bool:
    """A plugin's subclass may override any method, so it is scored alone."""
    return adapter in ADAPTERS.builtins and fits_a_head(adapter)


def adapter_scorers(reader: SplitReader, names: Mapping[str, str], model: Trainable, hparams: Hparams) -> list[Scorer]:
    """`names` has the adapter of each row."""
    scorers: list[Scorer] = []
    heads = {}
    for row, name in names.items():
        if shares_a_pass(name):
            heads[row] = ADAPTERS[name]
        else:
            scorers.append(AdapterScorer(reader, row, ADAPTERS[name], model, hparams))
    return [*scorers, HeadScorer(reader, heads, model)] if heads else scorers


class HeadScorer(Scorer):
    def __init__(self, reader: SplitReader, adapters: Mapping[str, type[HeadAdapter]], model: Trainable):
        counts = reader.spec.target_labels
        made = [(cls, own) for name, cls in adapters.items() for own in adapter_rows(name, cls, counts)]
        super().__init__(reader, [variant for _, variant in made])
        self.model, self._made = model, made

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        self._start_guard(self.model, self.model.predict)  # not earlier: it may have observed the validation data
        return super().validate(splits)

    def score(self, split: Split) -> Scores:
        with self.reader.own_stream(split), evaluating(self.model):
            source = self.reader.source_index(split)
            return self._of_target(split) if source is None else self._of_source(split, source)

    def _of_source(self, split: Split, source: int) -> Scores:
        """A source has its head already. So these rows select the model that they start from."""
        scores = Scores(len(split))
        for x, y in self.reader.batches(split):
            logits = self.model.head_logits(x)[source] if has_heads(self.model) else self.model.predict(x)
            scores.count(dict.fromkeys(self.variants, logits), y)
        return scores

    def _of_target(self, split: Split) -> Scores:
        sources = self._sources  # first, so that what it needs for a while doesn't add to the target's memory
        scores, labels = Scores(len(split)), []

        def inputs() -> Iterator[Tensor]:
            for x, y in self.reader.batches(split):
                labels.extend(y.tolist())
                yield x

        target = read_target(self.model, inputs())
        by_count = {
            count: with_labelled(self.model, target, labelled)
            for count in {variant.labels for variant in self.variants.values()}
            if (labelled := self.reader.target_labels(split, count)) is not None
        }
        truth = target.blocks[0].labels.new_tensor(labels).split([len(block.z) for block in target.blocks])
        for cls, variant in self._made:
            if variant.labels in by_count:
                head = cls.fitted_head(sources, by_count[variant.labels])
                for block, y in zip(target.blocks, truth, strict=True):
                    scores.count({variant.name: head(block.z, block.logits)}, y)
        return scores

    @cached_property
    def _sources(self) -> SourceSample:
        return read_sources(self.model, self.reader.sources_without(None))
