"""The parts of a registry, over one store. docs/service.md shows the layout."""

from fusery_registry.blobs import Blobs
from fusery_registry.builds import Builds
from fusery_registry.jobs import Broker, Jobs
from fusery_registry.roster import Roster
from fusery_registry.schedules import Schedules
from fusery_registry.stores import Store
from fusery_registry.tuning import Tuning


class Registry:
    """Jobs and workers are recorded in `job_store`, if they are not to last as long as builds."""

    def __init__(self, store: Store, broker: Broker, job_store: Store | None = None) -> None:
        self.store = store
        self.blobs = Blobs(store)
        self.builds = Builds(store, self.blobs)
        self.jobs = Jobs(job_store or store, broker)
        self.roster = Roster(job_store or store)
        self.tuning = Tuning(store)
        self.schedules = Schedules(store, self.jobs, self.tuning)
