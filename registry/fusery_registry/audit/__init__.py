"""The audit log: the record of every change, and the commit of those to tags and revocations."""

from fusery_registry.audit.index import Subject, named
from fusery_registry.audit.log import Audit
from fusery_registry.audit.snapshot import Snapshot

__all__ = ["Audit", "Snapshot", "Subject", "named"]
