"""Swaps the routing of an existing model for the fused functions, where it can be proven equal.

The steps, and the file for each:

    record     run a copy of the model once, and keep the calls that may be routing
    probe      rerun one layer in float64 on drawn inputs and weights
    rebatch    let a layer that is built for one batch size be rerun at a small one
    trace      list the operations it ran, and object to any that sampling cannot vouch for
    dynamic_*  propose plans: fused calls that fit its shapes and results
    em*        the same for the EM families
    proof      accept a plan only if outputs and gradients agree in every trial
    swap       run the plan in place of `forward`, while `facts` says that nothing has changed
"""

from .driver import accelerate
from .report import Replacement, Report
from .swap import restore

__all__ = ["Replacement", "Report", "accelerate", "restore"]
