"""Text made of a traced value is the text that Python would make, or is refused."""

import collections
import contextlib
import dataclasses
import io
import json
import logging
import pdb
import pickle
import string
import warnings

import numpy as np
import pytest

import fusery as fy
from tests.numpy_checks import assert_same

X = np.array([1, 2, 3], "f4")
GAINS = {"w1": 10}


@dataclasses.dataclass
class Box:
    item: object


TEXTS = [
    lambda v: f"w{v}",
    lambda v: f"{v!r} {v!s:>9} {v!a}",
    lambda v: str(v) + repr(v) + ascii(v) + format(v),
    lambda v: "{} {k}".format(v, k=v),  # noqa: UP032
    lambda v: "%s" % v + "%r %s" % (v, 1) + "%(k)s" % {"k": v},  # noqa: UP031
    lambda v: "-".join(map(str, [v, v + 1])),
    lambda v: str([v, (v,), {"k": v}, Box(v)]),
    lambda v: string.Template("$v").substitute(v=v),
    lambda v: str(ValueError(v)),
    lambda v: json.dumps({"v": [v]}, default=str),
    lambda v: repr(pickle.loads(pickle.dumps(v))),
]
NUMERIC = [
    lambda v: f"{v:07.2f}",
    lambda v: "%d %.1f" % (v, v),  # noqa: UP031
    lambda v: b"%d" % v,
]


def test_a_key_made_of_an_argument(traces):
    def plain(x, i):
        return x * GAINS.get(f"w{i}", 1)

    f = fy.jit(plain)
    for i in (1, 2, 1, 2):
        assert_same(f(X, i), plain(X, i))
    assert len(traces) == 2


@pytest.mark.parametrize("text", TEXTS + NUMERIC)
def test_numbers_are_compiled_in(text):
    f = fy.jit(text)
    for v in (1, 2, 1.0, 0.0, -0.0, 0.1, np.float32(0.1), np.int8(3), np.int8(4)):
        assert f(v) == text(v)


@pytest.mark.parametrize("text", TEXTS)
def test_literals_and_captured_integers_have_their_text(text):
    sizes = np.array([1, 2])

    def plain():
        return text(np.arange(3.0)) + text(sizes) + text(sizes.sum())

    f = fy.jit(plain)
    for sizes[0] in (1, 5):
        assert f() == plain()


@pytest.mark.parametrize("text", [*TEXTS, *NUMERIC, bytes, hash, lambda v: {1: 2}.get(v)])
@pytest.mark.parametrize("assume_pure", [False, True])
def test_what_is_only_known_at_run_time_is_refused(text, assume_pure):
    def plain(x):
        with contextlib.nullcontext():
            try:
                return x * GAINS.get(text(x.argmax()), 1)
            except Exception:
                return x

    with pytest.raises(fy.FuseryError, match="only known at run time"):
        fy.jit(plain, assume_pure=assume_pure)(X)


@pytest.mark.parametrize("find", [GAINS.get, GAINS.__getitem__, len])
def test_a_graph_cannot_compile_its_inputs_in(find):
    def plain(x, i):
        return x * find(f"w{i}")

    with pytest.raises(fy.FuseryError, match=r"(?s)from 'i'.*static_argnums") as caught:
        fy.trace(plain, X, 1)
    assert caught.value.where == f"test_texts.py:{plain.__code__.co_firstlineno + 1}"
    assert fy.trace(plain, X, 1, static_argnums=1).outputs


def test_text_that_is_only_shown_decides_nothing(capsys, caplog, traces):
    @fy.jit(assume_pure=True)
    def f(x, step):
        print(x, f"step {step}: {x.sum():.3f}", " ".join(f"{v}" for v in x[:1]))
        logging.getLogger("test").warning(
            "%s " + str(x),
            x,
        )
        warnings.warn(f"about {x}", stacklevel=1)
        return len(x)

    with pytest.warns(UserWarning, match="about Tensor") as warned:
        assert f(X, 1) == f(X, 2) == 3
    assert capsys.readouterr().out == "Tensor(f32[3]) step 1: Tensor(f32[]) Tensor(f32[])\n"
    assert "Tensor(f32[3])" in caplog.text and warned[0].filename == __file__
    assert len(traces) == 1


def test_text_that_is_shown_and_used_is_still_checked():
    def plain(i):
        key = f"w{i}"
        print(key)
        return GAINS.get(key, 1)

    f = fy.jit(plain, assume_pure=True)
    assert (f(1), f(2)) == (10, 1)
    with pytest.raises(fy.FuseryError, match="text needs"):
        f(X)


def test_the_functions_own_error_may_show_an_array():
    def plain(x):
        raise ValueError(f"bad {x}")

    with pytest.raises(ValueError, match=r"^bad Tensor\(f32\[3\]\)$"):
        fy.jit(plain)(X)


def test_a_debugger_may_show_arrays():
    shown = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p x\nargs\nc\n"), stdout=shown, readrc=False, nosigint=1)

    def plain(x):
        debugger.set_trace()
        return len(x)

    assert fy.jit(plain)(X) == 3
    assert "x = Tensor(f32[3])" in shown.getvalue()


class Plain:
    class Inner:
        pass


def test_stand_ins_have_the_text_of_what_they_stand_for():
    things = [Plain(), Plain.Inner, Box(1), {3, 1}, collections.OrderedDict(a=1), np, np.float32]

    def plain(f):
        return f"{things} {f.__name__} {f.__doc__} {max.__name__} {isinstance} {np.sum.__module__}"

    def make(name):
        def function():
            pass

        function.__name__ = name
        return function

    compiled = fy.jit(plain)
    for f in (make("relu"), make("gelu")):
        assert compiled(f) == plain(f)
