"""From a plan and its compiled kernels to something that runs."""
