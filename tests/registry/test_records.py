import pytest

from fusery.errors import VersionError
from fusery_registry.stores import Stored, records

FIELDS = {"name": "a,b", "sizes": [1, 2.5]}


def test_any_changed_byte_makes_a_record_absent():
    data = records.encode("job", FIELDS)
    assert records.decode("job", Stored(data, "")) == FIELDS
    for index in range(len(data)):
        damaged = data[:index] + bytes([data[index] ^ 2]) + data[index + 1 :]
        assert records.decode("job", Stored(damaged, "")) is None
        assert records.decode("job", Stored(data[:index], "")) is None


def test_a_newer_record_is_named_and_not_overwritten():
    with pytest.raises(VersionError, match=r"fusery\.job version 2"):
        records.decode("job", Stored(records.encode("job", {"version": 2}), ""))
