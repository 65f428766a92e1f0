"""Stand-ins for what belongs to libraries."""

from collections.abc import Callable
from typing import Any


class Wrapper:
    """A stand-in for a library's function, class or object, which compares equal to it."""

    def __init__(self, real: Any) -> None:
        self.__wrapped__ = real

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | unwrapped(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)


def unwrapped(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, Wrapper) else value


class Effectful(Wrapper):
    """Something that may be named and passed around, but whose use is reported first."""

    def __init__(self, real: Any, report: Callable[[], None]) -> None:
        super().__init__(real)
        self.__report = report

    def __used(self) -> Any:
        self.__report()
        return self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        return Effectful(value, self.__report) if callable(value) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__used()(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()})

    def __getitem__(self, key: Any) -> Any:
        return self.__used()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__used()[key] = value

    def __truediv__(self, other: Any) -> Any:
        return Effectful(self.__wrapped__ / other, self.__report)  # a longer path

    def __iter__(self) -> Any:
        return iter(self.__used())

    def __next__(self) -> Any:
        return next(self.__used())

    def __enter__(self) -> Any:
        return self.__used().__enter__()

    def __exit__(self, *details: Any) -> Any:
        return self.__wrapped__.__exit__(*details)
