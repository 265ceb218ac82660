"""Runs named checks, and says what each has found."""

import traceback
from collections.abc import Callable, Iterator, Mapping

import torch

from domainbed_drm.core.errors import InputError, abridged, describe
from domainbed_drm.core.hparams import Undeclared
from domainbed_drm.networks.blocks import NoBlocks
from domainbed_drm.runtime.device import torch_settings
from domainbed_drm.runtime.fingerprints import differences
from domainbed_drm.runtime.randomness import side_stream

Verdicts = Iterator[tuple[str, str]]  # each check's title, and what is wrong, or nothing


class Unfit(AssertionError):
    """One or more checks failed."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Unfit(problem)


def require_same(a: Mapping[str, int], b: Mapping[str, int], problem: str) -> None:
    differing = differences(a, b)
    require(not differing, f"{problem} {abridged(differing, 3)}")


def require_fit(cls: type, verdicts: Verdicts) -> None:
    if failures := [f"{title}: {problem}" for title, problem in verdicts if problem]:
        raise Unfit("\n  ".join([f"{cls.__name__} is not fit for a sweep:", *failures]))


def verdicts_of(checks: Mapping[str, Callable[[], None]]) -> Verdicts:
    for title, check in checks.items():
        problem = ""
        try:
            with side_stream(0), torch_settings(torch.device("cpu")):
                torch.set_num_threads(1)
                check()
        except Undeclared as error:  # every later check would say the same
            yield title, str(error)
            return
        except NoBlocks as error:
            yield title, f"{error}. The check chooses a ResNet if the algorithm sets READS_BLOCKS = True"
            return
        except (Unfit, InputError) as error:
            problem = str(error)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])][-1]
            problem = f"{describe(error)} ({place.filename}, line {place.lineno})"
        yield title, problem
