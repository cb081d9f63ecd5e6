"""Measure and reduce the sampling-dependent bias of masked diffusion language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dlmjax.data.sources import load_items as load_items
    from dlmjax.errors import DlmjaxError as DlmjaxError
    from dlmjax.evaluation.importing import score as score
    from dlmjax.evaluation.results import Results as Results
    from dlmjax.evaluation.sweeping import sweep as sweep
    from dlmjax.evaluation.utility.measuring import utility as utility
    from dlmjax.evaluation.utility.results import UtilityResults as UtilityResults
    from dlmjax.models.adapter import Adapter as Adapter
    from dlmjax.models.adapter_folder import export_adapter as export_adapter
    from dlmjax.models.distributed import connect as connect
    from dlmjax.models.model import Model as Model
    from dlmjax.models.model import load as load
    from dlmjax.reporting.report import report as report
    from dlmjax.runtime import configure as configure
    from dlmjax.sampling.checking import check_rule as check_rule
    from dlmjax.sampling.denoiser import Denoiser as Denoiser
    from dlmjax.sampling.generation import generate as generate
    from dlmjax.sampling.infilling import infill as infill
    from dlmjax.sampling.protocol import Rule as Rule
    from dlmjax.sampling.protocol import Schedule as Schedule
    from dlmjax.sampling.protocol import Step as Step
    from dlmjax.sampling.sampler import Sampler as Sampler
    from dlmjax.sampling.traces import Generation as Generation
    from dlmjax.training.loop import train as train
    from dlmjax.training.skew import group_skew as group_skew
    from dlmjax.workflows.demo import demo as demo
    from dlmjax.workflows.study import study as study

__version__ = "0.1.0"

# Imported on first use, so that `dlmjax --help` does not wait for JAX.
_MODULE_OF = {
    "DlmjaxError": "errors",
    "Results": "evaluation.results",
    "load_items": "data.sources",
    "score": "evaluation.importing",
    "report": "reporting.report",
    "Denoiser": "sampling.denoiser",
    "Generation": "sampling.traces",
    "infill": "sampling.infilling",
    "Rule": "sampling.protocol",
    "Schedule": "sampling.protocol",
    "Step": "sampling.protocol",
    "check_rule": "sampling.checking",
    "Adapter": "models.adapter",
    "export_adapter": "models.adapter_folder",
    "Model": "models.model",
    "configure": "runtime",
    "connect": "models.distributed",
    "sweep": "evaluation.sweeping",
    "utility": "evaluation.utility.measuring",
    "demo": "workflows.demo",
    "study": "workflows.study",
    "UtilityResults": "evaluation.utility.results",
    "generate": "sampling.generation",
    "load": "models.model",
    "Sampler": "sampling.sampler",
    "train": "training.loop",
    "group_skew": "training.skew",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'dlmjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dlmjax.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
