"""Time InferenceSession against ONNX Runtime's, with only the import changed.

Each runs a stream of requests with its default options, and a time is that of a request. OpenVINO
races on the networks too. The first call opens the session, compiles unless a cache holds the
build, and runs the stream. The exit status is 1 if Fusery fails or disagrees.
"""

import importlib
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import command
from benchmarks.contest import Contest, Row, Settings
from benchmarks.engines import FUSERY, Engines
from benchmarks.session_models import CASES, NETWORKS, Case
from benchmarks.stopwatch import Way
from benchmarks.streams import Request, stream_way

ORT = "onnxruntime"
MODULES = {FUSERY: "fusery.onnx", ORT: "onnxruntime"}
SETTINGS = Settings(rounds=5, round_seconds=0.2)


def prepare(engine: str, case: Case) -> list[Way]:
    if engine == "openvino":
        return [stream_way(_on_openvino(case), case.requests)]
    ort = importlib.import_module(MODULES[engine])
    ort.set_default_logger_severity(3)
    timed = judged = ort.InferenceSession(case.path)
    if case.judging_threads:
        options = ort.SessionOptions()
        options.intra_op_num_threads = case.judging_threads
        judged = ort.InferenceSession(case.path, options)
    return [stream_way(partial(timed.run, None), case.requests, partial(judged.run, None))]


def _on_openvino(case: Case) -> Any:
    from benchmarks.engines.on_openvino import request_for

    call = request_for(case.path)

    def run(request: Request) -> Any:
        return call.infer(request, share_inputs=True).to_tuple()

    return run


def check(case: Case) -> str | None:
    """How Fusery's results differ from ONNX Runtime's, if they do."""
    problem = case.disagreement(*(prepare(engine, case)[0].result() for engine in MODULES))
    return problem or (case.parts and check(case.parts))


def rows(
    names: Sequence[str], engines: Engines, settings: Settings, with_openvino: bool = True
) -> Iterator[Row]:
    for name in names:
        case = CASES[name]()
        peers = [ORT, "openvino"] if with_openvino and name in NETWORKS else [ORT]
        contest = Contest(name, engines.of([*peers, FUSERY]), settings)
        contest.prepare("benchmarks.sessions:prepare", case, first_call=True)
        contest.check(case.disagreement)
        if problem := case.parts and check(case.parts):
            contest.disqualify(FUSERY, problem)
        row = contest.run()
        if speedup := row.over(ORT):
            row.notes["Over ONNX Runtime"] = f"{speedup:.2f}×"
        yield row


if __name__ == "__main__":
    options = command.Parser("benchmarks.sessions", __doc__, CASES).read()
    sys.exit(command.run(rows, options, SETTINGS))
