"""From a kernel to code. Each kind of device has a folder, and a `Backend` in it."""
