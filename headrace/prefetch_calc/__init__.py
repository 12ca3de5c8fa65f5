"""How many messages a consumer should hold, and why."""

from headrace.core.workloads import Workload
from headrace.prefetch_calc.formula import Prefetch, calculate

__all__ = ["Prefetch", "Workload", "calculate"]
