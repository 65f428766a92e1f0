"""Exchanging arrays with PyTorch, on hardware. test_gpus.py runs this."""

import numpy as np
import pytest
import torch

import fusery as fy
from fusery import runtime
from fusery.errors import ArgumentError
from tests import gpus
from tests.client.runtime.on_cuda import X, assert_close, network, shared_network
from tests.compiling import artifact_of


def test_tensors_go_in_and_results_come_out_without_copies():
    result = shared_network()(torch.from_numpy(X).cuda().requires_grad_())
    for tensor in (torch.from_dlpack(result), torch.as_tensor(result, device="cuda")):
        assert tensor.data_ptr() == result.address
        assert_close(tensor.cpu(), network(X))


def test_work_on_another_stream_finishes_first():
    x = torch.from_numpy(X).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_close(shared_network()(x * 2), network(X * 2))


@pytest.mark.parametrize(
    ("view", "message"),
    [(torch.t, "contiguous"), (torch._neg_view, "negated"), (torch.Tensor.double, "not f64")],
)
def test_a_tensor_whose_memory_is_not_the_argument_is_refused(view, message):
    with pytest.raises(ArgumentError, match=message):
        shared_network()(view(torch.from_numpy(X).cuda()))


def test_weights_and_a_profile_take_tensors():
    graph, x = fy.trace(network, X), torch.from_numpy(X).cuda()
    weights = dict.fromkeys(graph.weights, torch.nn.Parameter(x).T)
    run = runtime.load(artifact_of(graph, target=gpus.real_cuda()), graph.binding, weights)
    assert_close(run(x), np.tanh(X @ X.T) @ X.T)
    assert run.profile(x).seconds > 0
