import threading
from contextlib import closing
from pathlib import Path

import pytest

from fusery.errors import CancelledError, ShapeError, UnavailableError
from fusery_workers.sandbox import Call, Child, Crash, Limits, Sandbox
from tests.servers import python_path, wait_until


@pytest.fixture(scope="module")
def sandbox():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", python_path(Path(__file__).parent))
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        made = Sandbox()
        yield made
        made.close()


def call(sandbox, name, limits=None, **arguments):
    return sandbox.call(Call(f"misbehaving:{name}", arguments), limits or Limits())


def test_json_and_bytes_go_in_and_come_out(sandbox):
    value = {"code": bytes(range(256)) * 9000, "list": [1, 2.5, None, "é"]}
    assert call(sandbox, "echo", value=value) == value


def test_our_errors_come_out_whole(sandbox):
    with pytest.raises(ShapeError) as caught:
        call(sandbox, "refuse")
    assert (caught.value.where, caught.value.hint) == ("node #3", "cut it")


def test_the_compiler_is_not_given_the_stores_keys(sandbox):
    assert "AWS_SECRET_ACCESS_KEY" not in call(sandbox, "settings")


@pytest.mark.parametrize(
    ("name", "message", "output"),
    [
        ("segfault", r"crashed \(Segmentation fault", "last words"),
        ("stumble", "failed with KeyError", "Traceback"),
        ("gorge", "ran out of memory", "MemoryError"),
    ],
)
def test_a_crash_costs_one_call(sandbox, name, message, output):
    with pytest.raises(Crash, match=message) as caught:
        call(sandbox, name, Limits(memory_mb=1024))
    assert output in caught.value.output
    assert call(sandbox, "echo", value=1) == 1


def test_calls_share_a_child_until_one_fails_or_it_is_closed(sandbox):
    def pid(child=None):
        return sandbox.call(Call("os:getpid", {}), Limits(), child=child)

    with closing(Child()) as child:
        first = pid(child)
        assert first == pid(child) != pid()
        with pytest.raises(ShapeError):
            sandbox.call(Call("misbehaving:refuse", {}), Limits(), child=child)
        second = pid(child)
    assert second != first
    wait_until(lambda: not any(Path("/proc", str(each)).exists() for each in (first, second)))


@pytest.mark.parametrize("name", ["die", "lose_server"])
def test_a_kill_from_outside_is_an_interruption(sandbox, name):
    with pytest.raises(UnavailableError, match="was killed"):
        call(sandbox, name)
    assert call(sandbox, "echo", value=1) == 1


def test_a_full_disk_is_an_interruption_and_no_fault_of_the_compiler(sandbox):
    with pytest.raises(UnavailableError, match="No space left"):
        call(sandbox, "overflow")


def test_a_call_that_takes_too_long_is_ended(sandbox, tmp_path):
    with pytest.raises(Crash, match=r"took more than 0\.2 s") as caught:
        call(sandbox, "hang", Limits(seconds=0.2), folder=str(tmp_path))
    assert caught.value.timed_out


def test_stopping_a_call_kills_its_process(sandbox, tmp_path):
    stop = threading.Event()

    def stop_once_it_runs():
        wait_until(lambda: any(tmp_path.iterdir()))
        stop.set()

    threading.Thread(target=stop_once_it_runs).start()
    with pytest.raises(CancelledError):
        sandbox.call(Call("misbehaving:hang", {"folder": str(tmp_path)}), Limits(), stop)
    [pid] = tmp_path.iterdir()
    wait_until(lambda: not Path("/proc", pid.name).exists())
