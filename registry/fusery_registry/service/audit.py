"""Questions about the past, and the upkeep of the store."""

from fusery.formats.names import Reference
from fusery.service import answers, calls
from fusery_registry.service import comparing, history
from fusery_registry.service.releases import ReleaseService
from fusery_registry.service.state import GroupService
from fusery_registry.upkeep.collecting import Collector
from fusery_registry.upkeep.verifying import Verifier


class AuditService(GroupService):
    def get_history(self, call: calls.GetHistory) -> answers.HistoryPage:
        return history.page(self.registry, self.actor, call)

    def get_diff(self, call: calls.GetDiff) -> answers.DiffReport:
        return comparing.diff(self._side(call.first), self._side(call.second))

    def get_miss(self, call: calls.GetMiss) -> answers.MissReport:
        return comparing.why(self.registry, self.actor, call.build_id)

    def verify(self, call: calls.Verify) -> answers.VerifyReport:
        self.actor.check(None)
        report = Verifier(self.registry, self.actor.name, call.repair).run(call)
        if report["repaired"]:
            self.state.forget_hits()
        return report

    def collect(self, call: calls.Collect) -> answers.CollectReport:
        self.actor.check(None)
        collector = Collector(self.registry, call.grace_s, call.keep)
        report = collector.run(self.actor.name, call.dry_run)
        self.state.forget_hits()
        return report

    def _side(self, name: str) -> comparing.Side:
        """A build by its id, or else a release."""
        wanted = Reference.of(name)
        if wanted.name is None and self.registry.store.stat(f"builds/{wanted.digest}"):
            return comparing.Side.of_build(self.registry, str(wanted.digest))
        release = ReleaseService(self.state, self.actor).named(wanted)
        return comparing.Side.of_release(self.registry, release)
