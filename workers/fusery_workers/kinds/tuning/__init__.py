"""The tuner's jobs: a search of a whole model or of single kernels, and what each has compiled."""

from fusery.documents import Data
from fusery.tuning.settings import Settings
from fusery_workers.kinds.tuning.model_search import ModelSearch
from fusery_workers.kinds.tuning.search import KernelsSearch
from fusery_workers.run import Run, Suspend


def tune(run: Run) -> Data | Suspend:
    is_whole = Settings.of(run.payload).scope == "model"
    return (ModelSearch if is_whole else KernelsSearch)(run).advance()
