"""`torch.compile(backend="fusery")` against eager PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.autograd.graph import increment_version
from torch.nn import functional as F
from torch.testing import assert_close

from fusery.client import Client
from fusery.errors import CompileError, FallbackWarning, UnsupportedError
from fusery.runtime import Program
from fusery.torch.backend import fallbacks

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::fusery.errors.FallbackWarning")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that the backend has had built."""
    torch.compiler.reset()
    torch.manual_seed(0)
    built, real = [], Client.compile

    def record(self, graph, **how):
        built.append(graph)
        return real(self, graph, **how)

    monkeypatch.setattr(Client, "compile", record)
    return built


def compiled(function, fullgraph=True, **how):
    return torch.compile(function, backend="fusery", fullgraph=fullgraph, **how)


def gradients(model, *inputs):
    model.zero_grad()
    model(*inputs).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


@torch.library.custom_op("fusery_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2, x / 4


halves.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
halves.register_autograd(lambda context, first, second: first / 2 + second / 4)


@torch.no_grad()
def test_a_changed_parameter_is_read_by_the_next_call(graphs):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)
    fast = compiled(model)
    assert_close(fast(x), model(x))
    model[0].weight.data.mul_(2)
    model[0].bias = nn.Parameter(torch.ones(3))
    assert_close(fast(x), model(x))
    assert len(graphs) == 1


def test_tensors_of_any_strides_cross_in_place_and_come_back_as_in_eager(monkeypatch):
    whole = torch.randn(2, 3, 4, 5)
    inputs = [
        whole.contiguous(memory_format=torch.channels_last),
        whole.transpose(0, 2),
        whole[:, 1:, ::2, -1],
        whole[0, 0, :, :1].expand(2, 4, 3),
        whole.flatten().unfold(0, 4, 3),
        whole[1, 2, 3, 4],
        whole[:0],
        whole.bfloat16().mT,
    ]
    read, real = [], Program.flat

    def record(self, *arrays):
        read.extend(array.ctypes.data for array in arrays if array.flags.c_contiguous)
        return real(self, *arrays)

    monkeypatch.setattr(Program, "flat", record)
    results = compiled(lambda xs: [x * 2 for x in xs])(inputs)
    for result, x in zip(results, inputs):
        assert_close(result, x * 2, check_stride=x.numel() > 0)
    assert {x.data_ptr() for x in inputs if x.numel()} <= set(read)
    whole.resize_(1000)


def test_inputs_are_updated_in_place_and_outputs_alias_as_in_eager():
    def step(counter, rows, x):
        rows[1] = x
        y = counter.add_(1) * 2
        return y, y[1:], y.clone(), x[:1]

    fast, x = compiled(step), torch.arange(3.0)
    counter, table = torch.zeros(3), torch.zeros(2, 6)
    for expected in 2, 4, 6:
        y, part, other, head = fast(counter, table[:, ::2], x)
        assert y.tolist() == [expected] * 3
    assert table.tolist() == [[0] * 6, [0, 0, 1, 0, 2, 0]]
    y.zero_()
    assert (part.tolist(), other.tolist(), head.data_ptr()) == ([0, 0], [6] * 3, x.data_ptr())


def write_and_read(a, b, c):
    return a.add_(1) * b + c


VIEWS = {
    "apart": lambda x: (x[0, :4], x[1, :4].clone(), x[2, :4].clone()),
    "in one array": lambda x: (x[0, :4], x[1, :4], x[2, :4]),
    "read twice": lambda x: (x[0, :4], x[1, :4], x[1, 1:5]),
    "by one": lambda x: (x[0, :4], x[0, 1:5], x[2, :4].clone()),
    "by two": lambda x: (x[0, :4], x[0, 2:6], x[2, :4].clone()),
    "through numpy": lambda x: (x[0, :4], torch.from_numpy(x.numpy()[0, 1:5]), x[2, :4].clone()),
}


@pytest.mark.parametrize(
    ("first", "fitting", "how"),
    [
        ("apart", ["apart", "in one array", "read twice"], {}),
        pytest.param(
            "apart", ["apart", "in one array", "read twice"], {"dynamic": True}, marks=slow
        ),
        pytest.param("by one", ["by one"], {}, marks=slow),
        pytest.param("through numpy", ["apart", "in one array", "read twice"], {}, marks=slow),
    ],
)
def test_arguments_that_overlap_otherwise_than_in_the_trace_run_in_pytorch(first, fitting, how):
    fast = compiled(write_and_read, fullgraph=False, **how)
    for name in first, *VIEWS:
        fallbacks.forget_warnings()
        x, expected = torch.arange(18.0).view(3, 6), torch.arange(18.0).view(3, 6)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            assert_close(fast(*VIEWS[name](x)), write_and_read(*VIEWS[name](expected)), msg=name)
        assert_close(x, expected, msg=name)
        assert any("overlaps" in str(each.message) for each in caught) != (name in fitting), name


@slow
@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_with_fullgraph_an_argument_that_overlaps_a_written_buffer_is_refused(freezing):
    model = nn.BatchNorm1d(2)
    with torch._inductor.config.patch(freezing=freezing):
        fast = compiled(lambda x, y: model(x) + y)
        fast(torch.ones(3, 2), torch.ones(2))
        with pytest.raises(UnsupportedError, match="overlaps another"):
            fast(torch.ones(3, 2), model.running_mean[:])
        fast(torch.ones(3, 2), model.weight[:])
    assert model.num_batches_tracked == 2


@slow
def test_views_that_interleave_are_compiled():
    fast = compiled(lambda a, b: a.add_(1) * b)
    fast(torch.zeros(6)[::2], torch.zeros(6)[1::2])
    x = torch.arange(6.0)
    assert fast(x[::2], x[1::2]).tolist() == [1, 9, 25]


def test_one_open_build_serves_all_sizes_up_to_its_bound(graphs):
    def centre(x, shift):
        return (x - x.sum(0) / x.shape[0] + shift).flatten(), x.shape[0] * 2

    fast = compiled(centre, dynamic=True)
    for rows, shift, builds in (3, 5, 1), (1000, -7, 1), (2000, 10**10, 2), (7, 2, 2):
        x = torch.randn(rows, 2, dtype=torch.float64)
        assert_close(fast(x, shift), centre(x, shift))
        assert len(graphs) == builds


def test_a_training_step_gives_eagers_gradients_and_running_statistics():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    twin, x = copy.deepcopy(model), torch.randn(3, 2, 5, 5)
    assert_close(gradients(compiled(twin), x), gradients(model, x), check_stride=True)
    assert_close(twin.state_dict(), model.state_dict())


@slow
def test_an_operator_that_writes_is_warned_of_by_its_own_name():
    @torch.library.custom_op("fusery_tests::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    x = torch.ones(2)
    with pytest.warns(FallbackWarning, match=r"fusery_tests\.double"):
        assert_close(compiled(lambda x: double(x) or x + 1, fullgraph=False)(x), torch.ones(2) * 3)


def test_what_is_lacking_runs_in_pytorch_with_one_warning_or_is_refused(graphs):
    def function(x):
        a, b = halves(x.sin().T)
        return a * halves(b)[1]

    x = torch.randn(2, 3)
    with pytest.raises(BackendCompilerFailed, match=r"(?s)fullgraph=True.*fusery_tests\.halves"):
        compiled(function)(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        assert_close(compiled(function, fullgraph=False)(x), function(x))
        compiled(lambda x: halves(x), fullgraph=False)(x)
    [warning] = [each for each in caught if each.category is FallbackWarning]
    assert "fusery_tests.halves" in str(warning.message)
    assert "test_compile.py" in str(warning.message)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'"),
        ({"options": {"freeze": True}}, "no option 'freeze'"),
        ({"options": {"freezing": "no"}}, "True or False"),
        ({"options": {"tune_s": -1}}, "above 0"),
    ],
)
def test_bad_settings_are_refused(how, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(torch.sin, **how)(torch.ones(2))


@slow
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "reduce-overhead"},
        {"options": {"triton.cudagraphs": True, "fuse": False}},
        {"options": {"tune_s": 1}},
    ],
)
def test_inductors_settings_and_ours_are_accepted(how):
    x = torch.randn(64, 64)
    assert_close(compiled(lambda x: (x @ x).sin(), **how)(x), (x @ x).sin(), atol=1e-4, rtol=0)


@slow
def test_max_autotune_tunes_each_build(monkeypatch):
    budgets, real = [], Client.tune

    def briefly(self, graph, seconds, **how):
        budgets.append(seconds)
        return real(self, graph, 1, **how)

    monkeypatch.setattr(Client, "tune", briefly)
    x = torch.randn(8)
    assert_close(compiled(lambda x: x * 2 + 1, mode="max-autotune")(x), x * 2 + 1)
    assert budgets == [60]


@slow
@pytest.mark.parametrize("by_switch", [False, True])
@torch.no_grad()
def test_frozen_parameters_are_weights_and_are_loaded_again_when_they_change(graphs, by_switch):
    models, x = [nn.Sequential(nn.Linear(4, 3), nn.Tanh()) for _ in range(2)], torch.randn(2, 4)
    with torch._inductor.config.patch(freezing=by_switch):
        fast = [
            compiled(each, options=None if by_switch else {"freezing": True}) for each in models
        ]
        for change in (
            lambda: None,
            lambda: models[0][0].weight.mul_(2),
            lambda: models[0].load_state_dict(models[1].state_dict()),
            lambda: models[0][0].bias.data.add_(1),
            lambda: (models[0][0].weight.data[2].zero_(), increment_version(models[0][0].weight)),
            lambda: setattr(models[1][0].weight, "data", torch.randn(3, 4)),
            lambda: setattr(models[1][0].weight, "data", torch.randn(3, 4)),
        ):
            change()
            assert_close([each(x) for each in fast], [each(x) for each in models])
    assert all(sum(port.weight for port in graph.binding.inputs) == 2 for graph in graphs)


@slow
def test_dropout_follows_the_seed_and_its_gradient_follows_the_mask():
    fast, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert 900 < (first == 0).sum() < 1100
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


@slow
def test_with_fallback_random_the_numbers_are_eagers():
    def noisy(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x)

    results = []
    for function in noisy, compiled(noisy, options={"fallback_random": True}):
        torch.manual_seed(1)
        results.append(function(torch.ones(50)))
    assert_close(*results)


@slow
def test_errors_in_a_call_are_of_eagers_classes():
    table = torch.randn(5, 2)
    look_up = compiled(lambda ids: F.embedding(ids, table))
    for bad in 5, -1:
        with pytest.raises(IndexError):
            look_up(torch.tensor([1, bad]))
    assert_close(look_up(torch.tensor([1, 4])), table[[1, 4]])

    def checked(x):
        torch._assert_async(x.sum() > 0, "the sum must be positive")
        return x + 1

    with pytest.raises(RuntimeError, match="must be positive"):
        compiled(checked)(-torch.ones(2))
    invert = compiled(lambda a: torch.linalg.inv(a) * 2)
    assert_close(invert(torch.eye(2)), torch.eye(2) * 2)
    with pytest.raises(torch.linalg.LinAlgError):
        invert(torch.ones(2, 2))


@slow
def test_autocast_gives_bfloat16_results_and_float32_gradients():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(4, 8)
    fast = compiled(copy.deepcopy(model))
    with torch.autocast("cpu"):
        assert_close(fast(x).add_(1), model(x).add_(1))
        assert_close(gradients(fast, x), gradients(model, x), atol=1e-2, rtol=0)


@slow
def test_python_numbers_and_sizes_from_data(graphs):
    def scaled(x, factor, start):
        count = (x > 0).sum().item()
        return x[x > 0] * (factor / 3) + count, x[start:] + torch.tensor([1.0]), count

    fast = compiled(scaled)
    for factor, start in (0.5, 2), (1.5, 3), (2.5, 4), (3.5, 5):
        x = torch.randn(9)
        assert_close(fast(x, factor, start), scaled(x, factor, start))
    assert len(graphs) <= 2


@slow
def test_conjugated_inputs_and_gradients_that_lie_nowhere():
    z = torch.randn(3, dtype=torch.complex64).conj()
    assert_close(compiled(lambda z, imag: z * 2j + imag)(z, z.imag), z * 2j + z.imag)
    x = torch.randn(3, requires_grad=True)
    compiled(lambda x: x.sin() * x)(x).sgn().sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


@slow
def test_training_with_open_sizes_gaps_and_a_lacking_operator(graphs):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(2, 4, 3, padding=1), nn.Linear(4, 3)

        def forward(self, x):
            y = F.max_pool2d(self.conv(x).relu(), 2)
            return self.head(sum(halves(y)).mean((2, 3)))

    model = Network()
    fast, counts = compiled(copy.deepcopy(model), fullgraph=False, dynamic=True), []
    with pytest.warns(FallbackWarning, match="halves"):
        for batch, side in (3, 6), (5, 10):
            x = torch.randn(batch, 2, side, side + 4)[..., 2:]
            assert_close(gradients(fast, x), gradients(model, x))
            counts.append(len(graphs))
    assert counts == [3, 3]


@slow
def test_hooks_may_change_the_strides_of_saved_tensors():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1))
    fast, x = compiled(copy.deepcopy(model)), torch.randn(2, 2, 5, 5)
    assert_close(gradients(fast, x), gradients(model, x))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        assert_close(gradients(fast, x), gradients(model, x))


@slow
@pytest.mark.parametrize("on_lists", [False, True])
def test_an_optimisers_step_compiles(on_lists):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    twin = copy.deepcopy(model)

    def stepper(parameters):
        optimizer = torch.optim.AdamW(parameters, 0.1, amsgrad=True, foreach=on_lists)
        return lambda: (nn.utils.clip_grad_norm_(parameters, 0.1), optimizer.step())

    steps = [stepper(list(each.parameters())) for each in (model, twin)]
    for each, step in zip((model, twin), (steps[0], compiled(steps[1], fullgraph=False))):
        for _ in range(3):
            gradients(each, x)
            step()
    assert_close(twin.state_dict(), model.state_dict())


@slow
def test_other_devices_run_in_pytorch(graphs):
    x = torch.ones(3, device="meta")
    with pytest.warns(FallbackWarning, match="whole graph: its tensors are on meta"):
        assert compiled(lambda x: x.sin(), fullgraph=False)(x).is_meta
    with pytest.warns(FallbackWarning, match="aten.cos.*on meta"):
        _, y = compiled(lambda x, y: (x.cos(), y + 1), fullgraph=False)(x, torch.ones(1))
    assert (y.item(), len(graphs)) == (2, 1)


@slow
def test_a_piece_that_fails_to_build_runs_in_pytorch(monkeypatch):
    def fail(*_, **__):
        raise CompileError("no luck")

    monkeypatch.setattr(Client, "compile", fail)
    x = torch.zeros(2)
    with pytest.warns(FallbackWarning, match="no luck"):
        assert compiled(lambda x: x.add_(1) * 2, fullgraph=False)(x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


@slow
def test_max_pooling_gives_eagers_indices_and_gradients_at_ties_and_nans():
    settings = [(3, 2, 1), (2, 3), (3, 1, 1), (2, 2, 1, 2, True), ((3, 2), (2, 1)), (5, 1)]

    def pools(xs):
        pairs = zip(xs, settings)
        return [torch.ops.aten.max_pool2d_with_indices(x, *each) for x, each in pairs]

    x = torch.randint(3, (2, 3, 7, 8)).float()
    x[0, 0, :4], x[1, 1, 2, 3:5] = -torch.inf, torch.nan
    found = []
    for function in compiled(pools), pools:
        xs = [x.clone().requires_grad_() for _ in settings]
        results = function(xs)
        sum((y * (1 + places)).sum() for y, places in results).backward()
        found.append((results, [each.grad for each in xs[:-1]]))
    assert_close(*found, equal_nan=True)
