"""The GPU back end: a kernel becomes a `gpu.func`, which is printed as CUDA C++ or OpenCL C."""
