"""A client installed from a release works against today's service, and reads today's files."""

import numpy as np
import pytest

import fusery as fy
from fusery.service.calls import SubmitBuild
from fusery_registry.access.actor import Actor
from tests.environments import Environment, build_wheel, unpack_release
from tests.networks import positive_rows

SESSION = """
import numpy as np, fusery as fy
from fusery import schedule as fs
from fusery.errors import ConflictError, RevokedError

x, w = np.ones((24, 16), "f4"), np.full((16, 16), 2, "f4")
assert fy.jit(fy.grad(lambda x: (x * x).sum()))(x).sum() == 2 * x.size

client, graph = fy.Client(), fy.trace(lambda x: x @ w, x)
build = client.compile(graph, targets=["host", "aarch64", "cuda:sm_90"])
assert build.load("host")(x)[0, 0] == 32 and not build.errors
assert "kernel" in str(client.explain(graph))

first = client.tag("old/model:prod", build, expect="none")
client.tag("old/model:prod", build, weights={name: 2 * w for name in graph.weights})
assert fy.load("old/model:prod", "host")(x)[0, 0] == 64
assert client.rollback("old/model:prod") == first
try:
    raise SystemExit(client.tag("old/model:prod", first, expect="none"))
except ConflictError:
    pass

tiles = fs.define(lambda root: fs.tile(fs.match(root, "linalg.matmul"), [fs.knob("n", [2, 4])]))
tuned = client.tune(graph, 60, schedule=tiles, on="client")
assert [trial.status for trial in tuned.trials] == ["ok", "ok"]
scheduled = client.compile(graph, schedule=tuned.schedule)
assert scheduled.load()(x)[0, 0] == 32

client.revoke(scheduled, "a test")
try:
    raise SystemExit(scheduled.load())
except RevokedError:
    pass
"""
TOO_NEW = """
import fusery as fy
from fusery.errors import VersionError

graph = open("open.json").read()
for read, what in (fy.load, "new/open:prod"), (fy.load, "open.fsy"), (fy.Graph.from_json, graph):
    try:
        raise SystemExit(read(what))
    except VersionError as error:
        assert error.code == "unsupported_version" and "version 2" in str(error)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    unpack_release(source := tmp_path_factory.mktemp("source"))
    return Environment(tmp_path_factory.mktemp("released"), build_wheel(source, source / "dist"))


def test_it_compiles_tunes_releases_and_audits(released, site):
    released.succeed("python", "-c", SESSION)
    for line in (
        "tag",
        "history old/model:prod",
        "diff old/model:prod old/model:prod",
        "pull old/model:prod -o model.fsy",
        "verify",
        "gc --dry-run",
        "keys",
    ):
        released.succeed("fusery", *line.split())
    assert fy.load(released.folder / "model.fsy", "host")(np.ones((24, 16), "f4"))[0, 0] == 32


def test_it_loads_what_todays_client_stores(released, site):
    site.release("new/model:prod", scale=3)
    site.client().compile(fy.trace(np.negative, np.ones(8, "f4"))).save(released.folder / "new.fsy")
    both = fy.trace(lambda x, y: (x + y, x - y), *np.ones((2, 8), "f4"))
    site.client().compile(both).save(released.folder / "both.fsy")
    check = (
        "import numpy as np, fusery as fy; x = np.ones(8, 'f4');"
        "assert fy.load('new/model:prod')(x)[0] == 4 and fy.load('new.fsy')(x)[0] == -1;"
        "assert [y[0] for y in fy.load('both.fsy')(3 * x, x)] == [4, 2]"
    )
    keys = ",".join(site.registry.keyring.current().trusted)
    released.succeed("python", "-c", check, FUSERY_TRUSTED_KEYS=keys)


def test_it_takes_a_target_that_it_knows_from_a_file_with_vulkan(released, site):
    build = site.client().compile(fy.trace(np.negative, np.ones(8, "f4")), ["host", "vulkan"])
    build.save(released.folder / "mixed.fsy")
    check = (
        "import numpy as np, fusery as fy; run = fy.load('mixed.fsy');"
        "assert run.target == fy.targets.host() and run(np.ones(8, 'f4'))[0] == -1"
    )
    keys = ",".join(site.registry.keyring.current().trusted)
    released.succeed("python", "-c", check, FUSERY_TRUSTED_KEYS=keys)


def test_it_names_the_version_of_open_sizes_and_still_audits(released, site):
    build = site.client().compile(positive_rows())
    site.client().tag("new/open:prod", build, reason="which it passes over")
    site.service.acting_for(Actor("new/ci", "new")).ask(
        SubmitBuild([*build.targets], positive_rows().hash)
    )
    build.save(released.folder / "open.fsy")
    (released.folder / "open.json").write_text(positive_rows().to_json())
    released.succeed("python", "-c", TOO_NEW)
    for line in ("tag", "history", "verify"):
        released.succeed("fusery", *line.split())
