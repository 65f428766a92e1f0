"""Graph + target + schedule -> artifact."""
