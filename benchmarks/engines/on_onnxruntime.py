"""ONNX Runtime's CPU provider, with all of its graph optimisations."""

import onnxruntime

from benchmarks.engines import cores
from benchmarks.engines.exports import onnx_file
from benchmarks.workloads import Training


def prepare(workload):
    if isinstance(workload, Training):
        return []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(onnx_file(workload), options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return [lambda *arrays: session.run(None, dict(zip(names, arrays)))[0]]
