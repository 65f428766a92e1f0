"""The toolchain's digest follows every file that can shape an artifact, and no front end."""

import shutil

import grimp
import pytest

from fusery_compiler import toolchain


@pytest.fixture
def digest_after(tmp_path, monkeypatch):
    for name in toolchain._PACKAGES:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(toolchain._folder(name), tmp_path / name, ignore=ignored)
    monkeypatch.setattr(toolchain, "_folder", tmp_path.joinpath)

    def edit(path):
        with (tmp_path / path).open("a") as file:
            file.write("# edited\n")
        return toolchain.digest.__wrapped__()

    return edit


@pytest.mark.parametrize(
    "path",
    [
        "fusery/placement.py",
        "fusery/schedule/source.py",
        "fusery_compiler/native/pool.c",
        "fusery_workers/kinds/building.py",
    ],
)
def test_an_edit_changes_it(path, digest_after):
    before = digest_after("fusery/nn/layers.py")
    assert before == digest_after("fusery/nn/layers.py") != digest_after(path)


def test_no_worker_imports_what_it_leaves_out():
    imports = grimp.build_graph(*toolchain._PACKAGES, cache_dir=None)
    for part in toolchain._FRONT_ENDS:
        for user in ("fusery_compiler", "fusery_workers.kinds", "fusery_workers.steps"):
            assert not imports.chain_exists(user, f"fusery.{part}", as_packages=True), (user, part)
