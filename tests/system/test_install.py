"""Fusery as its users install it: into a new environment, and used outside the checkout."""

import numpy as np
import pytest

from benchmarks import models
from tests.environments import ALONE, ROOT, Environment, build_wheel
from tests.networks import branches
from tests.servers import Fusery

JIT = """
import numpy as np, fusery as fy
x = np.linspace(-2, 2, 50, dtype=np.float32)
f = lambda x: np.maximum(x * x - x, 0)
np.testing.assert_array_equal(fy.jit(f)(x), f(x))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("bare"), wheel)


def test_the_bare_install_is_at_most_16_mb_beyond_numpy(bare):
    (packages,) = bare.folder.glob("venv/lib/*/site-packages")
    ours = [path for path in packages.iterdir() if not path.name.startswith("numpy")]
    files = [file for path in ours for file in (path, *path.rglob("*")) if file.is_file()]
    assert 1e6 < sum(file.stat().st_size for file in files if file.suffix != ".pyc") <= 16e6


def test_the_bare_install_compiles_through_a_service(bare, service):
    bare.succeed("python", "-c", JIT, FUSERY_URL=service.url)


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("serve", "server"),
        ("worker", "server"),
        ("compile g.json", "server"),
        ("compile m.onnx", "onnx"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(bare, line, extra):
    (bare.folder / "g.json").write_text(branches([3]).to_json())
    (bare.folder / "m.onnx").touch()
    done = bare.run("fusery", *line.split())
    assert done.returncode == 1
    assert f'pip install "fusery[{extra}]"' in done.stderr
    assert "Traceback" not in done.stderr


def check_minilm(environment, url, batch, tokens):
    import onnxruntime

    example = models.minilm(batch, tokens)
    np.savez(environment.folder / "in.npz", **example.inputs)
    dims = [f"--dim={name}={size}" for name, size in example.dims.items()]
    environment.succeed("fusery", "run", example.path, *dims, "in.npz", "-oout.npz", FUSERY_URL=url)
    (expected,) = onnxruntime.InferenceSession(example.path).run(None, example.inputs)
    with np.load(environment.folder / "out.npz") as outputs:
        np.testing.assert_allclose(outputs["last_hidden_state"], expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_thin_client_runs_minilm(wheel, service, tmp_path):
    thin = Environment(tmp_path, f"{wheel}[onnx]")
    check_minilm(thin, service.url, 1, 128)
    check_minilm(thin, service.url, 3, 37)


@pytest.mark.slow
def test_an_install_from_git_serves_and_compiles(tmp_path):
    whole = Environment(tmp_path, f"fusery[server,onnx] @ git+file://localhost{ROOT}")
    whole.succeed("python", "-c", JIT)
    with Fusery("serve", tmp_path, settings=ALONE, python=whole.python) as service:
        check_minilm(whole, service.url, 1, 128)
