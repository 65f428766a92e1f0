"""From a kernel to code. Each device has a folder."""
