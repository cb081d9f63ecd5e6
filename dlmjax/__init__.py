"""Measure and reduce the sampling-dependent bias of masked diffusion language models."""

# Lazy, so that `--help` does not wait for JAX.
lazy from dlmjax.data.sources import load_items as load_items
lazy from dlmjax.errors import DlmjaxError as DlmjaxError
lazy from dlmjax.evaluation.importing import score as score
lazy from dlmjax.evaluation.results import Results as Results
lazy from dlmjax.evaluation.showing import show as show
lazy from dlmjax.evaluation.sweeping import sweep as sweep
lazy from dlmjax.evaluation.utility.measuring import utility as utility
lazy from dlmjax.evaluation.utility.results import UtilityResults as UtilityResults
lazy from dlmjax.models.adapter import Adapter as Adapter
lazy from dlmjax.models.adapter_folder import export_adapter as export_adapter
lazy from dlmjax.models.distributed import connect as connect
lazy from dlmjax.models.model import Model as Model
lazy from dlmjax.models.model import load as load
lazy from dlmjax.reporting.report import report as report
lazy from dlmjax.runtime import configure as configure
lazy from dlmjax.sampling.checking import check_rule as check_rule
lazy from dlmjax.sampling.denoiser import Denoiser as Denoiser
lazy from dlmjax.sampling.generation import generate as generate
lazy from dlmjax.sampling.infilling import infill as infill
lazy from dlmjax.sampling.protocol import Rule as Rule
lazy from dlmjax.sampling.protocol import Schedule as Schedule
lazy from dlmjax.sampling.protocol import Step as Step
lazy from dlmjax.sampling.sampler import Sampler as Sampler
lazy from dlmjax.sampling.traces import Generation as Generation
lazy from dlmjax.training.loop import train as train
lazy from dlmjax.training.skew import group_skew as group_skew
lazy from dlmjax.workflows.demo import demo as demo
lazy from dlmjax.workflows.study import study as study

__version__ = "0.2.0"
__all__ = [name for name in globals() if not name.startswith("_")]
