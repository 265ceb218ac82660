"""`--jobs_per_gpu auto`: which jobs fit on a GPU together, by the memory that earlier jobs were measured to take."""

from collections import defaultdict
from collections.abc import Sequence

from domainbed_drm.sweep.planning.jobs import Job

USABLE_SHARE = 0.9
UNMEASURED_ALGORITHM = 2.0  # times the hungriest measured one on that dataset


class Packing:
    def __init__(self) -> None:
        # By dataset, algorithm and samples in a step.
        self._shares: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))

    def measured(self, job: Job, share: float) -> None:
        known = self._shares[job.dataset][job.algorithm]
        known[_samples(job)] = max(share, known.get(_samples(job), 0))

    def share_of(self, job: Job) -> float:
        """The share of a GPU's memory that the job is expected to take, erring high. All of it, if nothing is known."""
        by_algorithm = self._shares[job.dataset]
        if job.algorithm in by_algorithm:
            return _bound(by_algorithm[job.algorithm], _samples(job))
        others = [_bound(known, _samples(job)) for known in by_algorithm.values()]
        return UNMEASURED_ALGORITHM * max(others) if others else 1.0

    def fits(self, job: Job, running: Sequence[Job]) -> bool:
        return not running or sum(map(self.share_of, [job, *running])) <= USABLE_SHARE

    def how_many_like(self, job: Job) -> int:
        return max(1, int(USABLE_SHARE / max(self.share_of(job), 1e-3)))


def _samples(job: Job) -> int:
    return job.batch_size * (len(job.shared.info.domains) - len(job.test_envs))


def _bound(known: dict[int, float], samples: int) -> float:
    """Memory doesn't fall as the batch grows, and grows at most in proportion to it."""
    return min(share * max(1, samples / measured) for measured, share in known.items())
