"""The `fusery` command."""

from fusery.cli.command import Command, positive
from fusery.cli.entry import main

__all__ = ["Command", "main", "positive"]
