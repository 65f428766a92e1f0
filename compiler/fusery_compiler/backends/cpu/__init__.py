"""The CPU back end: a kernel -> linalg on one block -> Transform schedule -> LLVM."""
