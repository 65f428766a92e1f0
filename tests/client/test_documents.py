"""Formats can gain fields without changing a digest, a hash or a version that exists."""

import json
from dataclasses import dataclass, replace

import pytest

import fusery as fy
from fusery.documents import canonical_json, digest, since
from fusery.formats.artifact import Manifest
from fusery.formats.release import Release
from fusery.graph import node
from fusery.graph import primitives as p
from fusery.graph.anonymous import anonymize
from fusery.options import Options
from tests.private_service import model


@pytest.mark.parametrize("kind", [Manifest, Release])
def test_a_document_is_known_by_the_bytes_that_were_read(kind, tmp_path):
    client = fy.Client()
    build = client.compile(model(1))
    made = client.tag("grown", build) if kind is Release else build.variants[0].artifact().manifest
    data = made.to_data() | {"remark": "from a later writer"}
    for text in (canonical_json(data), json.dumps(data, indent=1).encode()):
        read = kind.from_bytes(text)
        assert (read, read.to_bytes(), read.digest) == (made, text, digest(text))
    assert kind.from_data(data).digest == digest(canonical_json(data))
    assert replace(read).digest == made.digest


def test_a_new_attribute_counts_only_where_it_is_used(monkeypatch):
    x = p.Input("x", fy.Spec((4,)))()
    before = fy.Graph([p.Scan("add", 0)(x)])

    @dataclass(frozen=True)
    class Scan(p.Scan):
        reverse: bool = since(3, False)

    monkeypatch.setitem(node.PRIMITIVES, "scan", Scan)
    same, other = (fy.Graph([Scan("add", 0, reverse)(x)]) for reverse in (False, True))
    assert (same.hash, anonymize(same).data) == (before.hash, anonymize(before).data)
    assert same.to_data()["version"] == 1
    assert other.hash != before.hash
    assert other.to_data()["version"] == anonymize(other).data["version"] == 3


def test_a_new_option_leaves_keys_alone_until_it_is_set():
    @dataclass(frozen=True)
    class Later(Options):
        fast: bool = since(2, False)

    assert Later().to_data() == Options().to_data()
    assert Later(fast=True).to_data() == Options().to_data() | {"fast": True}
