"""What the planner and the back ends share: kernels, plans, and the `Backend` protocol."""
