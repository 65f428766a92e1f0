"""The base of layers, models and optimisers."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from fusery.documents import reading
from fusery.errors import ArgumentError
from fusery.files import PathLike, mapped, replacing
from fusery.formats import weights
from fusery.graph.spec import Array, Spec
from fusery.trees import Record, flatten


class Stateful(Record):
    """Arrays under dotted names, which can be saved and loaded."""

    def state_dict(self) -> dict[str, Array]:
        """Every array, by name. They are the object's own, not copies."""
        leaves, tree = flatten(self)
        return dict(zip(tree.paths(), leaves))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Self:
        """Copy values into the arrays. If anything does not fit, nothing changes."""
        own = self.state_dict()
        missing, unknown = own.keys() - state.keys(), state.keys() - own.keys()
        if strict and (missing or unknown):
            raise ArgumentError(
                f"the state lacks {sorted(missing)} and has {sorted(unknown)} too many",
                hint="pass strict=False to load the names that both have",
            )
        values = {name: np.asarray(state[name]) for name in own if name in state}
        for name, value in values.items():
            wanted, given = (Spec(a.shape, a.dtype) for a in (own[name], value))
            if (wanted.shape, wanted.kind) != (given.shape, given.kind):
                raise ArgumentError(f"'{name}' must be {wanted}, not {given}")
        for name, value in values.items():
            own[name][...] = value
        return self

    def save(self, path: PathLike) -> None:
        """Write the state as a safetensors file."""
        with replacing(path) as file:
            file.writelines(weights.WeightsFile(self.state_dict()).chunks())

    def load(self, path: PathLike, strict: bool = True) -> Self:
        """Read the state from a safetensors file."""
        with reading(str(path)):
            return self.load_state_dict(weights.view(mapped(path)), strict)


class Module(Stateful):
    """A layer or a model. Its attributes hold NumPy arrays and other modules.

    Every float array in it is a parameter, unless its class lists it in `buffers`.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} cannot be called", hint="give it a forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def named_parameters(self) -> list[tuple[str, Array]]:
        leaves, tree = flatten(self)
        names = list(tree.paths())
        return [(names[index], leaves[index]) for index in parameter_places(self)]

    def parameters(self) -> list[Array]:
        return [array for _, array in self.named_parameters()]

    def modules(self) -> Iterator["Module"]:
        """This module and all within it."""
        stack: list[Any] = [self]
        while stack:
            item = stack.pop()
            if isinstance(item, Module):
                yield item
                item = vars(item)
            if isinstance(item, dict | list | tuple):
                stack += reversed(item.values() if isinstance(item, dict) else item)

    def train(self, mode: bool = True) -> Self:
        """Switch Dropout and BatchNorm, here and within, to their behaviour in training."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __repr__(self) -> str:
        shown = {
            name: Spec(value.shape, value.dtype) if hasattr(value, "shape") else value
            for name, value in vars(self).items()
        }
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"


def parameter_places(value: Any) -> list[int]:
    """Which leaves of a module, or of any nesting of arrays, are to be trained."""
    leaves, tree = flatten(value)
    return [
        index
        for index, (leaf, is_buffer) in enumerate(zip(leaves, tree.in_buffers()))
        if not is_buffer and Spec((), leaf.dtype).kind == "f"
    ]


class Sequential(Module):
    """Layers, or plain functions, applied one after another."""

    def __init__(self, *layers: Any) -> None:
        for index, layer in enumerate(layers):
            if not callable(layer):
                raise ArgumentError(
                    f"layer {index} is a {type(layer).__name__}, which cannot be called",
                    hint="pass the layers one by one, as in Sequential(*layers)",
                )
            setattr(self, str(index), layer)

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(index)) for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
