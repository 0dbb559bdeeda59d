"""Small functions for comparing architectures: synthetic tasks, a training run, sweeps and a check of muP.

They are written on jaxformer's public API alone, so you can copy one and change it.
"""

from jaxformer.study.coordinates import CoordinateReport, coordinate_check
from jaxformer.study.fitting import accuracy, fit
from jaxformer.study.results import Results
from jaxformer.study.sweeping import sweep
from jaxformer.study.tasks import copy, modular_arithmetic, parity, permutations, recall

__all__ = [
    "CoordinateReport",
    "Results",
    "accuracy",
    "coordinate_check",
    "copy",
    "fit",
    "modular_arithmetic",
    "parity",
    "permutations",
    "recall",
    "sweep",
]
