"""Blobs, builds, jobs, tags and the audit log, on a directory or S3."""
