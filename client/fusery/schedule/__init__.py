"""Schedules: Transform-dialect scripts with their choices left in them."""
