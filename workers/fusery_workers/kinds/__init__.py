"""Every kind of job, by name."""

from fusery_workers.kinds import building, explaining, schedules, tuning
from fusery_workers.kinds.tuning import candidates, variants
from fusery_workers.run import Kind

KINDS = {
    "build": Kind(building.build),
    "rebuild": Kind(building.rebuild, public=True),
    "explain": Kind(explaining.explain, public=True),
    "stages": Kind(explaining.stages),
    "kernels": Kind(building.compile_batch),
    "schedule": Kind(schedules.query, public=True),
    "alias": Kind(schedules.alias),
    "tune": Kind(tuning.tune, public=True),
    "candidate": Kind(candidates.compile_candidate),
    "variant": Kind(variants.build_variant),
}
