"""Jobs, the workers that take them, and the broker between the two."""
