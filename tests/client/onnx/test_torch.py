import numpy as np
import pytest

import fusery as fy
from fusery.errors import ArgumentError, TraceError
from fusery.graph.gradients import with_gradients
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_close


def tied_model():
    import torch
    from torch import nn

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
            self.head.weight = self.embed.weight
            self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)  # equal, but not tied
            self.norm, self.unused = nn.BatchNorm1d(3), nn.Linear(2, 2)
            self.power = nn.Parameter(torch.tensor(2.0))
            self.shift = nn.Parameter(torch.ones(10))  # as an input is called
            self.sub = nn.Parameter(torch.ones(10))  # as the exporter calls a result

        def forward(self, ids, pair, repeats, *, shift):
            hidden = self.second(self.first(self.embed(ids)) + pair[0] - 2 * pair[1])
            logits = self.head(self.norm(hidden).abs() ** self.power)
            return logits * repeats * self.sub + shift * self.shift

    return Tied().eval()


def test_a_module_keeps_its_names_and_loads_its_state_dict():
    import torch

    torch.manual_seed(0)
    module, ids, same = tied_model(), torch.tensor([[1, 2, 9], [0, 4, 4]]), torch.zeros(4)
    graph = fy.from_torch(module, (ids, [same, same], 3), {"shift": torch.zeros(10)})
    assert set(graph.weights) == set(module.state_dict())
    build, pair, shift = fy.Client().compile(graph), list(torch.randn(2, 4)), torch.randn(10)

    def check(run):
        expected = module(ids, pair, 3, shift=shift).detach().numpy()
        assert_close([run(ids, pair, shift)], [expected])

    check(build.load())
    for names in (None, ["head.weight"], ["embed.weight"], ["second.bias", "power"]):
        state = module.state_dict()
        for name in names or dict(module.named_parameters()):
            state[name] += torch.rand(state[name].shape)
        new = {name: state[name].clone() for name in names or state}
        check(build.load(weights=new))
    with pytest.raises(ArgumentError, match="tied"):
        build.load(weights={"head.weight": torch.ones(10, 4), "embed.weight": torch.zeros(10, 4)})


def test_what_is_not_a_module_is_refused():
    with pytest.raises(ArgumentError, match=r"torch\.nn\.Module"):
        fy.from_torch(np.negative, ())


@pytest.mark.slow
def test_a_module_that_cannot_be_exported_says_why():
    import torch

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(TraceError, match="cannot export"):
        fy.from_torch(Branching().eval(), torch.ones(3))
    with pytest.raises(TraceError, match="running_mean"), pytest.warns(match="training mode"):
        fy.from_torch(torch.nn.BatchNorm1d(3), torch.ones(2, 3))


@pytest.mark.slow
def test_fine_tuning_the_last_layer_of_minilm_gives_pytorchs_gradients():
    import torch
    from transformers import AutoModel

    from benchmarks.models import minilm

    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    inputs = {name: torch.from_numpy(x) for name, x in minilm(2, 16).inputs.items()}
    graph = with_gradients(fy.from_torch(module, (), inputs), "encoder.layer.5.*")
    cotangent = torch.randn(2, 16, 384, generator=torch.Generator().manual_seed(0))
    outputs = fy.Client().compile(graph).load()(**inputs, **{"grad.output_0": cotangent})
    gradients = dict(zip(graph.output_names, outputs))
    module(**inputs).last_hidden_state.backward(cotangent)
    last_layer = dict(module.encoder.layer[5].named_parameters(prefix="grad.encoder.layer.5"))
    assert len(last_layer) == 16
    for name, parameter in last_layer.items():
        expected = parameter.grad.numpy()
        # A key's bias has no effect on a softmax, so its gradient is rounding error alone.
        tolerance = 1e-4 * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(gradients[name], expected, 0, tolerance, err_msg=name)


def test_interpolation_reads_the_elements_that_eager_does():
    import torch

    cases = [{"size": 4}, *({"scale_factor": scale} for scale in (1 / 7, 0.6, 0.3, 1.2))]

    class Resized(torch.nn.Module):
        def forward(self, x):
            return [torch.nn.functional.interpolate(x, **how) for how in cases]

    x = torch.arange(28.0).reshape(1, 1, 28)
    ours = interpret(fy.from_torch(Resized().eval(), (x,)), x.numpy())
    assert ours[0].ravel().tolist() == ours[1].ravel().tolist() == [0, 7, 14, 21]
    assert_close(ours, [y.numpy() for y in Resized()(x)], 0)
