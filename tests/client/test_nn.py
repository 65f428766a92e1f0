"""Layers, losses and optimisers as compiled code, against PyTorch's with the same weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusery as fy
from fusery import nn
from fusery.errors import ArgumentError, FormatError, OutOfRangeError, ShapeError
from fusery.graph.interpreter import interpret
from fusery.tracing.effects import ImpureError
from fusery_compiler.passes import optimize


@pytest.fixture(autouse=True)
def _seeded():
    nn.manual_seed(0)
    torch.manual_seed(0)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)


def twins(build):
    """One model from each library, with equal arrays."""
    ours, theirs = build(nn), build(torch.nn)
    return ours.load_state_dict(theirs.state_dict()), theirs


def check_formula(ours, theirs, x, *more):
    """Values and gradients on the interpreter, which is quicker than compiling each layer."""

    def run(model, x, *more):
        y, pull_back = fy.vjp(lambda model, x: model(x, *more), model, x)
        by_model, by_x = pull_back(2 + np.tanh(y))
        return y, by_x, by_model.parameters()

    graph = optimize(fy.trace(run, ours, x, *more))
    results = interpret(graph, *ours.state_dict().values(), x, *more)
    x = torch.tensor(x, requires_grad=True)
    y = theirs(x, *map(torch.tensor, more))
    gradients = torch.autograd.grad(y, [x, *theirs.parameters()], 2 + torch.tanh(y))
    for result, wanted in zip(results, [y, *gradients], strict=True):
        assert_close(result, wanted)


IMAGES = normal(2, 4, 9, 8)
KINKS = np.float32([[-100, -1.5, 0, 0.3, 100], [0, 0, 0, 1, 1]])
LAYERS = [
    ("Linear", (8, 3), IMAGES),
    ("Conv1d", (9, 2, 4, 1, "same"), IMAGES[0]),
    ("Conv2d", (4, 6, (3, 2), 2, (1, 2), (1, 2), 2), IMAGES),
    ("Conv2d", (4, 2, 3), IMAGES[0]),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), IMAGES),
    ("MaxPool2d", (3, 2, 1), IMAGES.round()),
    ("AvgPool2d", (2,), IMAGES),
    ("AdaptiveAvgPool2d", ((4, 2),), IMAGES),
    ("LayerNorm", ((9, 8),), IMAGES),
    ("BatchNorm2d", (4,), IMAGES),
    ("Flatten", (1, 2), IMAGES),
    ("GELU", ("tanh",), KINKS),
    ("Softmax", (1,), KINKS),
    ("LogSoftmax", (0,), KINKS),
    *[
        (name, (), KINKS)
        for name in ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus"]
    ],
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "settings", "x"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layer(name, settings, x):
    ours, theirs = twins(lambda library: getattr(library, name)(*settings))
    check_formula(ours.eval(), theirs.eval(), x)


LOSSES = [
    ("MSELoss", {}, normal(2, 5)),
    ("L1Loss", {"reduction": "sum"}, KINKS.round()),
    ("HuberLoss", {"delta": 0.5, "reduction": "none"}, normal(2, 5)),
    ("BCEWithLogitsLoss", {}, np.float32(normal(2, 5) > 0)),
    ("NLLLoss", {}, np.array([4, 0])),
    ("CrossEntropyLoss", {}, np.array([0, 3])),
    ("CrossEntropyLoss", {"label_smoothing": 0.1}, np.array([-100, 3])),
    ("CrossEntropyLoss", {}, np.float32([[0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]])),
]


@pytest.mark.parametrize(("name", "settings", "target"), LOSSES, ids=[loss[0] for loss in LOSSES])
def test_loss(name, settings, target):
    check_formula(*twins(lambda library: getattr(library, name)(**settings)), KINKS, target)


def test_embedding_and_attention_called_directly():
    table, their_table = twins(lambda library: library.Embedding(7, 8))
    ours, theirs = twins(lambda library: library.MultiheadAttention(8, 2))
    ids, seen = np.array([[1, 6, 1, 0], [2, 2, 5, 3]]), np.arange(4) < np.array([[4], [2]])
    x = their_table(torch.tensor(ids)).transpose(0, 1)
    hidden = {"key_padding_mask": torch.tensor(~seen), "attn_mask": torch.ones(4, 4).triu(1) > 0}
    result = ours(table(ids), mask=seen[:, None, None], is_causal=True)
    assert_close(result.numpy(), theirs(x, x, x, **hidden)[0].transpose(0, 1))


def small_mlp(library):
    return library.Sequential(library.Linear(6, 5), library.ReLU(), library.Linear(5, 3))


def tied(library):
    layer = library.Linear(3, 3)
    return library.Sequential(layer, library.Tanh(), layer)


def small_cnn(library):
    first = library.Conv2d(4, 3, 3, bias=False), library.BatchNorm2d(3), library.MaxPool2d(2)
    return library.Sequential(*first, library.Flatten(), library.Linear(27, 3))


def test_a_model_gives_the_same_however_it_is_called():
    (ours, theirs), x = twins(small_mlp), normal(4, 6)
    graph = fy.trace(ours, x)
    assert sorted(graph.weights) == sorted(theirs.state_dict())
    loaded = fy.Client().compile(graph).load()
    for result in np.asarray(ours(x)), ours(fy.Tensor(x)).numpy(), fy.jit(ours)(x), loaded(x):
        assert_close(result, theirs(torch.tensor(x)))


@pytest.mark.parametrize(
    ("build", "x", "name", "settings"),
    [
        (small_mlp, normal(2, 6), "Adam", {"weight_decay": 0.1}),
        (tied, normal(2, 3), "AdamW", {"weight_decay": 0.1}),
        (small_mlp, normal(2, 6), "SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (small_cnn, IMAGES, "SGD", {"momentum": 0.9}),
    ],
)
def test_training_updates_parameters_and_statistics_in_place(build, x, name, settings):
    (ours, theirs), labels = twins(build), np.array([2, 0])
    arrays = ours.state_dict()
    optimizer = getattr(nn, name)(ours, **settings)
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    step = nn.training_step(ours, optimizer, lambda m, x, y: nn.functional.cross_entropy(m(x), y))
    for rate in 0.02, 0.01, 0.03:
        optimizer.lr = their_optimizer.param_groups[0]["lr"] = rate
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        their_optimizer.zero_grad()
        loss.backward()
        their_optimizer.step()
        assert_close(step(x, labels), loss)
    for key, wanted in theirs.state_dict().items():
        assert_close(arrays[key], wanted)


def test_an_optimiser_steps_plain_arrays_outside_a_trace():
    parameters = {"w": np.float32([1, 2]), "b": np.float32([3])}
    optimizer = nn.SGD(parameters, lr=0.5, momentum=0.5)
    for _ in range(2):
        optimizer.step(parameters, {"w": np.float32([2, 0]), "b": np.float32([4])})
    assert (parameters["w"].tolist(), parameters["b"].tolist()) == ([-1.5, 2], [-2])
    with pytest.raises(ShapeError, match="same parameters"):
        optimizer.step(parameters, [np.float32([1])])


def test_dropout_follows_its_state():
    layer, ones = nn.Dropout(0.25), np.ones(100_003, np.float32)
    start = layer.state.copy()
    masked = fy.jit(lambda layer, x: fy.grad(lambda x: layer(x).sum())(x), donate_argnums=0)
    first, second = layer(ones), masked(layer, ones)
    first = first.numpy()
    assert layer.state.tolist() == [start[0], 2]
    np.testing.assert_array_equal(first, nn.functional.dropout(ones, 0.25, start))
    assert set(first.tolist()) == set(second.tolist()) == {0, float(np.float32(4 / 3))}
    assert abs((first == 0).mean() - 0.25) < 0.005
    for other in second, np.roll(first, 1):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.015
    np.testing.assert_array_equal(layer.eval()(ones), ones)


def test_safetensors_files_pass_to_and_from_pytorch(tmp_path):
    ours, theirs, path = small_cnn(nn), small_cnn(torch.nn), tmp_path / "model.safetensors"
    ours.save(path)
    theirs.load_state_dict(load_file(path))
    save_file(theirs.state_dict(), path)
    for name, array in small_cnn(nn).load(path).state_dict().items():
        np.testing.assert_array_equal(array, ours.state_dict()[name], strict=True)


def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    model, path = small_mlp(nn), tmp_path / "model.safetensors"
    before, other = model[0].weight.copy(), small_mlp(nn).state_dict()
    with pytest.raises(ArgumentError, match=r"'2.bias' must be f32\[3\], not f32\[4\]"):
        model.load_state_dict({**other, "2.bias": normal(4)})
    with pytest.raises(ArgumentError, match=r"lacks \['0.bias'"):
        model.load_state_dict({"0.weight": other["0.weight"]})
    small_mlp(nn).save(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(FormatError):
        model.load(path)
    np.testing.assert_array_equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Linear(3, 2)(normal(2, 4)), ShapeError, r"test_nn.py.*cannot take f32\[2,4\]"),
        (lambda: nn.MSELoss()(normal(3, 1), normal(3)), ShapeError, "but the target"),
        (lambda: nn.CrossEntropyLoss()(KINKS, np.array([0, 5])).numpy(), OutOfRangeError, "range"),
        (lambda: nn.CrossEntropyLoss()(KINKS, np.array([0, -1])).numpy(), OutOfRangeError, "range"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ArgumentError, "groups=2 must divide 3 and 4"),
        (lambda: nn.BatchNorm(5)(KINKS[:1]), ShapeError, "several values"),
        (lambda: nn.MaxPool2d(size=2), ArgumentError, "it takes kernel_size"),
        (lambda: nn.Sequential([nn.ReLU()]), ArgumentError, "one by one"),
        (lambda: fy.jit(nn.Dropout())(KINKS), ImpureError, r"call model\.eval\(\)"),
        (lambda: nn.Dropout(2), ArgumentError, "probability"),
    ],
)
def test_a_mistake_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


class Centred(nn.Module):
    buffers = ("mean",)

    def __init__(self, in_place):
        self.weight, self.mean, self.in_place = np.ones(3, "f4"), np.zeros(3, "f4"), in_place

    def forward(self, x):
        if self.in_place:
            self.mean[...] = x.mean(0)
        else:
            self.mean = x.mean(0)
        return (x * self.weight).sum()


def test_a_step_updates_a_buffer_in_place_and_never_drops_a_new_one():
    def train(model):
        step = nn.training_step(model, nn.SGD(model, lr=1), lambda model, x: model(x))
        step(x=np.ones((2, 3), "f4"))
        return model.weight.tolist(), model.mean.tolist()

    assert train(Centred(in_place=True)) == ([-1] * 3, [1] * 3)
    with pytest.raises(fy.FuseryError, match=r"writes to its argument 'model\.mean'"):
        train(Centred(in_place=False))


def test_a_loss_that_captures_the_model_would_train_nothing():
    model = nn.Linear(3, 1)
    step = nn.training_step(model, nn.SGD(model), lambda _, x: model(x).sum())
    with pytest.raises(fy.FuseryError, match="nothing would be trained"):
        step(np.ones((2, 3), "f4"))
