"""A whole process that loads a model and calls it once: first_result.py ENGINE MODEL INPUTS.npz

It prints the time of its result, its peak memory in KiB, and the result's first value.
"""

import sys
import time

import numpy as np

engine, model, inputs = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3]))
if engine == "fusery":
    import fusery as fy

    result = fy.load(model)(**inputs)
else:
    import onnxruntime

    result = onnxruntime.InferenceSession(model).run(None, inputs)[0]
done = time.time()

with open("/proc/self/status") as status:  # getrusage would count the parent's memory too
    peak = next(line.split()[1] for line in status if line.startswith("VmHWM"))
print(done, peak, result.flat[0])
