import pytest

from fusery.array import programs
from fusery.tracing import calls


@pytest.fixture
def traces(monkeypatch):
    """The functions that have been traced so far, one entry each time."""
    traced, record = [], calls.record

    def counting(traceable, *rest):
        traced.append(traceable.function)
        return record(traceable, *rest)

    monkeypatch.setattr(calls, "record", counting)
    return traced


@pytest.fixture
def graphs(monkeypatch):
    """The hashes of the graphs that have been asked for so far."""
    hashes, load = [], programs.load

    def counting(graph, *rest):
        hashes.append(graph.hash)
        return load(graph, *rest)

    monkeypatch.setattr(programs, "load", counting)
    return hashes
