"""Every kind of job, by name."""

from fusery_workers.kinds import building
from fusery_workers.run import Kind

KINDS = {
    "build": Kind(building.build),
    "kernels": Kind(building.compile_batch),
}
