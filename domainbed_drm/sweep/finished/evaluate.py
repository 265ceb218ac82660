"""`sweep evaluate`: a launch whose jobs score a finished sweep's models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from domainbed_drm.core.errors import InputError, counted, describe
from domainbed_drm.core.plugins.loading import entry_digest
from domainbed_drm.core.spec.options import Option, accepted, options_of
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS
from domainbed_drm.core.spec.scoring_spec import ScoringSpec
from domainbed_drm.core.store.records import EVALUATIONS
from domainbed_drm.sweep.finished.due_scorings import MACHINE_OPTIONS, EvaluationOptions, EvaluationPlan
from domainbed_drm.sweep.finished.saved_models import SweepModels
from domainbed_drm.sweep.launch import Launch
from domainbed_drm.sweep.planning.jobs import Job
from domainbed_drm.sweep.planning.sweep_options import SHARED_RUN_OPTIONS, SweepOptions
from domainbed_drm.sweep.settling import known_options, load_sources, sweep_options
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

_AS_FOR_LAUNCH = ("output_dir", "command_launcher", "dry_run", "skip_confirmation")


def evaluation_options() -> dict[str, Option]:
    """Its own, and those of `launch` that say where the jobs run."""
    of_training = (options_of(SweepOptions).keys() | SHARED_RUN_OPTIONS) - {*_AS_FOR_LAUNCH, *MACHINE_OPTIONS}
    known = {name: declared for name, declared in known_options().items() if name not in of_training}
    known["data_dir"] = RUN_OPTIONS["data_dir"]._replace(help="by default, where the runs found it", default=None)
    known["skip_confirmation"] = known["skip_confirmation"]._replace(help="accepted as for launch; evaluate never asks")
    return options_of(EvaluationOptions) | known


class Evaluate(Launch):
    def __init__(self, given: Mapping[str, Any]):
        """`given` has the flags, or the arguments of `evaluate_sweep`."""
        _, plugins = load_sources({"plugin": given.get("plugin")})
        values: dict[str, Any] = accepted(given, evaluation_options()) | {"plugin": plugins}
        own = {name: values.pop(name) for name in options_of(EvaluationOptions) if name in values}
        self.wanted = EvaluationOptions(**own)
        if self.wanted.ensembles and "training_domain" not in self.wanted.selection:
            raise InputError("--ensembles needs training_domain in --selection")
        self.machine = {name: values[name] for name in MACHINE_OPTIONS if name in values}
        options = sweep_options(values)
        self.scored = SweepFolder.existing(options.output_dir)
        super().__init__(replace(options, output_dir=str(self.scored.path / EVALUATIONS)))

    def _make_jobs(self) -> list[Job]:
        self.plan = EvaluationPlan(SweepModels(self.scored), self.wanted, self.machine, self.sweep.path)
        return self.plan.jobs()

    def _preflight(self) -> str:
        from domainbed_drm.training.scoring_job import check_scoring

        specs = {job.id: cast(ScoringSpec, job.spec) for job in self.pending}
        kinds = {(self.plan.experiment_of[name], spec.variant): spec for name, spec in specs.items()}
        for spec in kinds.values():
            with self._checking():
                try:
                    check_scoring(spec)
                except Exception as error:
                    add_on = f" with {', '.join(spec.adapters)}" * bool(spec.adapters)
                    raise InputError(f"can't score {spec.algorithm}{add_on}: {describe(error)}") from error
        return ""

    def _warn_of_finished(self) -> None:
        """A job's id covers all that could differ."""

    def _subject(self) -> str:
        if not self.jobs:
            return "The records hold all that was asked for. Name --adapters, --ensembles, or a plugin."
        models = {file for job in self.jobs for file in getattr(job.shared, "models", ())}
        versions = {name: entry_digest("adapters", name)[:6] for name in self.wanted.adapters}
        current = "".join(f" {name} is at version {version}." for name, version in versions.items() if version)
        return f"Scoring {counted(len(models), 'model')} of {self.scored.path}, with no training.{current}"
