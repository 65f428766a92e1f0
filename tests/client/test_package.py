"""The package's names, which are imported on first use."""

import importlib
import operator
import subprocess
import sys

import pytest

import fusery as fy
from fusery import moved


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_every_public_name_is_there():
    assert all(callable(getattr(fy, name)) for name in fy.__all__)
    assert set(fy.__all__) <= set(dir(fy))
    with pytest.raises(AttributeError, match="jitt"):
        _ = fy.jitt


def test_any_module_can_be_the_first_to_be_imported():
    program = """
import importlib, pkgutil, sys, fusery
for name in [each.name for each in pkgutil.iter_modules(fusery.__path__)]:
    for loaded in [each for each in sys.modules if each.split(".")[0] == "fusery"]:
        del sys.modules[loaded]
    if name != "__main__":
        importlib.import_module(f"fusery.{name}")
"""
    assert run(program).stderr == ""


def test_a_module_needs_no_import_of_its_own():
    assert run("import fusery as fy; fy.errors.ShapeError, fy.nn.Linear").stderr == ""


def test_loading_needs_no_tracer():
    done = run("import sys, fusery; fusery.load; print(*sys.modules)")
    assert "fusery.loading" in done.stdout.split()
    assert "fusery.tracing" not in done.stdout.split()


@pytest.mark.parametrize(("old", "new"), moved.MOVED.items())
def test_a_module_keeps_the_name_that_a_release_gave_it(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
    assert operator.attrgetter(old.removeprefix("fusery."))(fy) is sys.modules[new]
