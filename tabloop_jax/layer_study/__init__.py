"""What each in-context layer contributes: interventions, probes, similarity and loop dynamics."""

from tabloop_jax.layer_study.interventions import win_tie_lose
from tabloop_jax.layer_study.models import CheckpointModel, Head, LayeredModel
from tabloop_jax.layer_study.study import study_table
from tabloop_jax.layer_study.suite import study_suite

__all__ = ["CheckpointModel", "Head", "LayeredModel", "study_suite", "study_table", "win_tie_lose"]
