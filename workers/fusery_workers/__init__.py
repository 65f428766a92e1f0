"""Celery tasks, leases, the sandbox and the no-server mode."""
