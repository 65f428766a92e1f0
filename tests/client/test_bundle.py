import json
import random
import zipfile
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fusery as fy
from fusery import targets
from fusery.bundle import Bundle, Variant
from fusery.documents import canonical_json, digest
from fusery.errors import ArgumentError, FormatError, IntegrityError, TargetError, VersionError
from fusery.formats import fsy
from fusery.formats import weights as weights_format
from fusery.formats.artifact import Artifact, Manifest
from fusery.graph import Binding
from tests.handmade import adder, layer

X = np.float32([1, 2, 3, 4])
WEIGHTS = {"w": 10 * X, "b": 100 * X}
ODD_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", [], [[]], [0], [-1, 9], {}, {"a": None}]


def bundle_for(*names, weights=WEIGHTS):
    artifacts = {targets.resolve(name): layer(4, name)[0] for name in names}
    return Bundle([Variant(layer(4)[1], artifacts)], weights)


def tiny_bundle():
    """Its code is left out, so that there are few enough bytes to try them all."""
    artifact, binding = layer(4)
    small = Artifact(replace(artifact.manifest, blobs={"library": digest(b"")}), {digest(b""): b""})
    return Bundle([Variant(binding, {targets.host(): small})], WEIGHTS, {"note": b"hello"})


def mutations(data):
    """Copies of a JSON value, each with one part replaced or removed."""
    yield from ODD_VALUES
    if isinstance(data, dict):
        for key, value in data.items():
            yield {other: data[other] for other in data if other != key}
            yield from (data | {key: changed} for changed in mutations(value))
    elif isinstance(data, list):
        for index, value in enumerate(data):
            yield from (
                [*data[:index], changed, *data[index + 1 :]] for changed in mutations(value)
            )


def test_a_file_runs_on_the_best_of_its_targets(tmp_path):
    bundle_for("aarch64", "x86-64-v2", "host").save(tmp_path / "m.fsy")
    run = fy.load(tmp_path / "m.fsy")
    assert run.target == targets.host() and run(X).tolist() == (131 * X).tolist()
    lowest = targets.runnable()[-1]
    other = fy.load(str(tmp_path / "m.fsy"), lowest, weights={"b": 0 * X})
    assert other.target == lowest and other(X).tolist() == (31 * X).tolist()


def test_a_file_for_another_machine_says_so(tmp_path):
    bundle_for("arm64-macos").save(tmp_path / "m.fsy")
    with pytest.raises(TargetError, match="cannot run arm64-macos"):
        fy.load(tmp_path / "m.fsy")


def test_a_file_without_weights_asks_for_them(tmp_path):
    bundle_for("host").save(tmp_path / "m.fsy", weights=False)
    with pytest.raises(ArgumentError, match="no value for weight 'w', 'b'"):
        fy.load(tmp_path / "m.fsy")
    assert fy.load(tmp_path / "m.fsy", weights=WEIGHTS)(X).tolist() == (131 * X).tolist()


def test_a_file_holds_several_shapes(tmp_path):
    variants = [Variant(adder(n)[1], {targets.host(): adder(n)[0]}) for n in (3, 4)]
    Bundle(variants).save(tmp_path / "m.fsy")
    run = fy.load(tmp_path / "m.fsy")
    assert (run(X, X).tolist(), run(X[:3], X[:3]).tolist()) == ([2, 4, 6, 8], [2, 4, 6])


def test_a_file_is_a_plain_reproducible_zip_with_mapped_aligned_weights(tmp_path):
    weights = {
        "odd": np.arange(3, dtype="int8"),
        "a/../ü\n": np.arange(6, dtype=">f8").reshape(2, 3).T,
        "empty": np.zeros((0, 2), "float16"),
        "scalar": np.array(True),
        "large": np.arange(64, dtype="float16"),
    }
    weights = {"tied": weights["large"], **weights}
    for name in "first", "second":
        replace(tiny_bundle(), weights=weights).save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    with zipfile.ZipFile(tmp_path / "first") as archive:
        assert archive.testzip() is None
        theirs = safetensors.numpy.load(archive.read("weights.safetensors"))
    read = Bundle.read(tmp_path / "first")
    assert read.attachments == {"note": b"hello"} and theirs.keys() == weights.keys() - {"tied"}
    for name, value in theirs.items():
        assert np.array_equal(value, weights[name]) and np.array_equal(value, read.weights[name])
        assert read.weights[name].flags.aligned and not read.weights[name].flags.writeable
    assert read.weights["tied"] is read.weights["large"]
    assert read.weights["large"].ctypes.data % 64 == 0


def test_weights_written_by_the_safetensors_package_can_be_read():
    weights = {"a": X.astype(ml_dtypes.bfloat16), "b": np.arange(5, dtype="uint16")}
    read = weights_format.view(safetensors.numpy.save(weights, metadata={"by": "them"}))
    assert {n: (a.dtype, a.tolist()) for n, a in read.items()} == {
        n: (a.dtype, a.tolist()) for n, a in weights.items()
    }


def test_saving_over_a_loaded_file_leaves_the_program_whole(tmp_path):
    bundle_for("host").save(tmp_path / "m.fsy")
    run = fy.load(tmp_path / "m.fsy")
    bundle_for("host", weights={"w": X, "b": X}).save(tmp_path / "m.fsy")
    assert run(X).tolist() == (131 * X).tolist()
    assert [path.name for path in tmp_path.iterdir()] == ["m.fsy"]


def test_every_changed_missing_or_added_byte_is_detected(tmp_path):
    path = tmp_path / "m.fsy"
    tiny_bundle().save(path)
    good, chance = path.read_bytes(), random.Random(0)
    damaged = [good[:size] for size in range(0, len(good), 37)] + [good + b"\0", b"\0" + good]
    for index, byte in enumerate(good):
        damaged.append(good[:index] + bytes([byte ^ chance.randrange(1, 256)]) + good[index + 1 :])
    with path.open("r+b", buffering=0) as file:
        for content in damaged:
            file.seek(0)
            file.truncate(file.write(content))
            with pytest.raises((FormatError, IntegrityError)):
                Bundle.read(path)


def test_a_malformed_index_raises_only_our_errors(tmp_path, monkeypatch):
    path = tmp_path / "m.fsy"
    bundle_for("host").save(path)
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read("index.json"))
    refused = 0
    for changed in mutations(index):
        monkeypatch.setattr(fsy, "parse_json", lambda *_, changed=changed: changed)
        try:
            fy.load(path)(X)
        except fy.FuseryError:
            refused += 1
    assert refused > 500


def test_malformed_manifests_and_weights_raise_only_our_errors():
    def view(header):
        text = canonical_json(header)
        weights_format.view(len(text).to_bytes(8, "little") + text + bytes(16))

    header = {"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}}
    for read, data in (
        (Manifest.from_data, json.loads(layer(4)[0].manifest.to_bytes())),
        (view, header),
    ):
        refused = 0
        for changed in mutations(data):
            try:
                read(changed)
            except fy.FuseryError:
                refused += 1
        assert refused > 100


def test_what_is_not_a_bundle_is_named(tmp_path, monkeypatch):
    path = tmp_path / "m.fsy"
    with pytest.raises(ArgumentError, match=r"m\.fsy: cannot read it: No such file"):
        fy.load(path)
    with pytest.raises(ArgumentError, match="not a plain file"):
        tiny_bundle().save(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(FormatError, match=r"not a \.fsy file"):
        fy.load(path)
    tiny_bundle().save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(IntegrityError, match="cut short"):
        fy.load(path)
    with monkeypatch.context() as newer:
        newer.setattr(Binding, "version", 99)
        tiny_bundle().save(path)
    with pytest.raises(VersionError, match="version 99"):
        fy.load(path)
