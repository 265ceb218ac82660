"""What one job of `sweep evaluate` is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from domainbed_drm.core.spec.options import NAME, PATH, Several, choice, option, whole
from domainbed_drm.core.spec.run_spec import RunSpec

ENSEMBLES = ("eoa", "diwa", "diwa-restricted")


@dataclass(frozen=True, kw_only=True)
class ScoringSpec(RunSpec):
    """The options of a run say which data the models were trained on. `hparams` fixes only an adapter's.

    It scores one adapter or all that share a pass, an ensemble, a hook's model, or else the algorithm's own variants.
    """

    PROGRAM = ("domainbed_drm", "score")

    models: tuple[str, ...] = option((), Several(PATH), "the model's file, and an ensemble's further files")
    ensemble: str | None = option(None, choice(*ENSEMBLES), "how the models are taken together")
    variant: str | None = option(None, NAME, "the name to record the scores under")
    hook: str | None = option(None, NAME, "the variant that the models are, if they come from a hook")
    follows: str | None = option(None, NAME, "the variant that selected the model, if not the algorithm's own")
    backbone: str | None = option(None, NAME, "the models' backbone, which may come from a plugin")
    backbone_weights: str | None = option(None, PATH, "where the weights are that the models' files don't hold")
    run_dir: str = option("", PATH, "the finished run that the scores belong to")
    step: int = option(0, whole(0), "and the step in it")

    @property
    def record_steps(self) -> tuple[int, ...]:
        return (self.step,)

    @property
    def finished_run(self) -> Path:
        return Path(self.run_dir)

    @property
    def purpose(self) -> str:
        return f"step {self.step}: {self.variant or ', '.join(self.adapters) or self.hook or 'its own variants'}"

    def uses(self, registry: str, name: str) -> bool:
        return name == self.backbone if registry == "backbones" else super().uses(registry, name)
