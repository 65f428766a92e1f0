"""The tuner's jobs: a search, and the candidates that it has compiled round by round."""

from fusery_workers.kinds.tuning.candidates import compile_candidate
from fusery_workers.kinds.tuning.search import tune

__all__ = ["compile_candidate", "tune"]
