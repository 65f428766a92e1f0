"""Stand-ins for what belongs to libraries."""

from collections.abc import Callable
from typing import Any

from fusery.array import recording
from fusery.tracing.effects import Effect
from fusery.tracing.session import Session


class Wrapper:
    """A stand-in for a library's function, class or object, which compares equal to it."""

    __wrapped__: Any

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "__wrapped__", real)
        for name in ("__doc__", "__module__"):  # which this class has too
            object.__setattr__(self, name, getattr(real, name, None))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__ if recording.is_asked_by_user() else self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | unwrapped(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)


def unwrapped(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, Wrapper) else value


class Substitute(Wrapper):
    """A function whose calls go to another."""

    def __init__(self, real: Any, instead: Callable[..., Any]) -> None:
        super().__init__(real)
        self.__instead = instead

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__instead(*args, **kwargs)


class Effectful(Wrapper):
    """Something that may be named and passed around, but whose use is reported first."""

    def __init__(self, real: Any, effect: Effect, session: Session) -> None:
        super().__init__(real)
        self.__effect, self.__session = effect, session

    def __used(self) -> Any:
        self.__session.use(self.__effect)
        return self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        return Effectful(value, self.__effect, self.__session) if callable(value) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {name: unwrapped(value) for name, value in kwargs.items()}
        result = self.__used()(*map(unwrapped, args), **named)
        if result is None or type(result) is int:  # as from print and write
            self.__session.texts.shown()
        elif type(result).__module__ == "logging":  # a logger, whose methods only show text too
            return Effectful(result, self.__effect, self.__session)
        return result

    def __getitem__(self, key: Any) -> Any:
        return self.__used()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__used()[key] = value

    def __truediv__(self, other: Any) -> Any:
        return Effectful(self.__wrapped__ / other, self.__effect, self.__session)  # a longer path

    def __iter__(self) -> Any:
        return iter(self.__used())

    def __next__(self) -> Any:
        return next(self.__used())

    def __enter__(self) -> Any:
        return self.__used().__enter__()

    def __exit__(self, *details: Any) -> Any:
        return self.__wrapped__.__exit__(*details)
