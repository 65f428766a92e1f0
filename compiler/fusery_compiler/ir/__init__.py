"""What the planner and the back ends share: kernels, plans, and their form in MLIR."""
