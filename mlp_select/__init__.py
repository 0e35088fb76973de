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
    from mlp_select.evaluation.evaluate import cross_validate as cross_validate
    from mlp_select.evaluation.evaluate import evaluate as evaluate
    from mlp_select.exporters.logic import export_logic as export_logic
    from mlp_select.exporters.runtime import export_runtime as export_runtime
    from mlp_select.inference.metadata import Metadata as Metadata
    from mlp_select.inference.selector import Selector as Selector
    from mlp_select.network.flax_module import MLPNet as MLPNet
    from mlp_select.report.html import render_report as render_report
    from mlp_select.store.folder import save as save
    from mlp_select.store.loading import load as load
    from mlp_select.training.config import Config as Config
    from mlp_select.training.config import load_config as load_config
    from mlp_select.training.fit import fit as fit
    from mlp_select.workflows.suggest import suggest as suggest
    from mlp_select.workflows.train import train as train

__version__ = "0.1.0"

_MODULES = {
    "Benchmarks": "data.benchmarks",
    "Config": "training.config",
    "InputError": "errors",
    "MLPNet": "network.flax_module",
    "Metadata": "inference.metadata",
    "Selector": "inference.selector",
    "TrainingError": "errors",
    "compare": "evaluation.comparison",
    "cross_validate": "evaluation.evaluate",
    "evaluate": "evaluation.evaluate",
    "export_logic": "exporters.logic",
    "export_runtime": "exporters.runtime",
    "fit": "training.fit",
    "load": "store.loading",
    "load_config": "training.config",
    "read_benchmarks": "data.reading",
    "read_workload": "data.workload",
    "render_report": "report.html",
    "save": "store.folder",
    "simulate": "data.simulation",
    "suggest": "workflows.suggest",
    "train": "workflows.train",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
