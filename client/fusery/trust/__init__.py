"""Signatures, and which keys a client believes."""

from fusery.trust.store import Challenge, LocalTrust, Trust, pinned_keys

__all__ = ["Challenge", "LocalTrust", "Trust", "pinned_keys"]
