"""What Fusery stores and ships, and how each document is read; see docs/formats.md."""
