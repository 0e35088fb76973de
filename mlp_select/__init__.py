"""Train the MLP that TensileLite and hipBLASLt use to pick a GEMM kernel.

Names are imported on first use, so that inference never loads the training libraries and
`mlp-select --help` never loads JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlp_select.data.benchmarks import Benchmarks as Benchmarks
    from mlp_select.data.reading import read_benchmarks as read_benchmarks
    from mlp_select.data.simulation import simulate as simulate
    from mlp_select.data.workload import read_workload as read_workload
    from mlp_select.errors import InputError as InputError
    from mlp_select.errors import TrainingError as TrainingError
    from mlp_select.evaluation.comparison import compare as compare
    from mlp_select.evaluation.evaluating import cross_validate as cross_validate
    from mlp_select.evaluation.evaluating import evaluate as evaluate
    from mlp_select.evaluation.report import render_report as render_report
    from mlp_select.evaluation.suggestion import suggest as suggest
    from mlp_select.metadata import Metadata as Metadata
    from mlp_select.model import MLPNet as MLPNet
    from mlp_select.pipeline import train as train
    from mlp_select.selector import Selector as Selector
    from mlp_select.store.exporting import export_logic as export_logic
    from mlp_select.store.exporting import export_runtime as export_runtime
    from mlp_select.store.folder import save as save
    from mlp_select.store.loading import load as load
    from mlp_select.training.config import Config as Config
    from mlp_select.training.config import load_config as load_config
    from mlp_select.training.fitting import fit as fit

__version__ = "0.1.0"

_MODULES = {
    "Benchmarks": "data.benchmarks",
    "Config": "training.config",
    "InputError": "errors",
    "MLPNet": "model",
    "Metadata": "metadata",
    "Selector": "selector",
    "TrainingError": "errors",
    "compare": "evaluation.comparison",
    "cross_validate": "evaluation.evaluating",
    "evaluate": "evaluation.evaluating",
    "export_logic": "store.exporting",
    "export_runtime": "store.exporting",
    "fit": "training.fitting",
    "load": "store.loading",
    "load_config": "training.config",
    "read_benchmarks": "data.reading",
    "read_workload": "data.workload",
    "render_report": "evaluation.report",
    "save": "store.folder",
    "simulate": "data.simulation",
    "suggest": "evaluation.suggestion",
    "train": "pipeline",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
