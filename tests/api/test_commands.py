"""A service with a wrong setting says so, and does not start."""

import pytest

from fusery.cli import main


@pytest.mark.parametrize("command", ["serve", "worker"])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"FUSERY_BROKER": "amqp://127.0.0.1"}, "not a kind of broker"),
        ({"FUSERY_BROKER": "redis://127.0.0.1:port/0"}, "not a Redis URL"),
        ({"FUSERY_BROKER": "redis://127.0.0.1:1/jobs"}, "not a Redis URL"),
        ({"FUSERY_STORE": "gs://bucket"}, "is not a store"),
        ({"FUSERY_STORE": "s3://bucket", "AWS_ENDPOINT_URL": "127.0.0.1:1"}, "Invalid endpoint"),
    ],
)
def test_a_wrong_setting_is_named(command, settings, words, monkeypatch, capsys):
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in (keys | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    assert main([command]) == 1
    assert words in capsys.readouterr().err
