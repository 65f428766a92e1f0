"""Models of transformers through `torch.compile`, whole and unedited, one layer deep."""

import numpy as np
import pytest

from benchmarks.torch_compile import MODELS, Variant

pytestmark = pytest.mark.slow


def results(name, **variant):
    from benchmarks.torch_compile import session

    return [
        session.results_of(each, name, Variant(layers=1, **variant)) for each in ("fusery", None)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_with_no_fallback(name):
    ours, theirs = results(name, size=32)
    np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("name, tolerance", [("train_transformer", 1e-4), ("train_resnet18", 2e-2)])
def test_fifty_steps_follow_eagers_losses(name, tolerance):
    ours, theirs = results(name, batch=8, size=48)
    assert theirs[-4:].mean() < 0.9 * theirs[:4].mean()
    np.testing.assert_allclose(ours, theirs, 0, tolerance * theirs[0])
