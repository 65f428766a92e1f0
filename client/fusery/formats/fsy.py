"""`.fsy` files: a model's artifacts, names and weights in one zip; see docs/formats.md."""

import hashlib
import mmap
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from fusery import files
from fusery.documents import (
    canonical_json,
    check_version,
    digest,
    expect,
    expect_digest,
    parse_json,
)
from fusery.errors import FormatError, IntegrityError
from fusery.formats.artifact import Artifact, Manifest, check_binding
from fusery.formats.weights import WeightsFile, mapped_digest, view
from fusery.graph import Binding
from fusery.graph.spec import Array

FORMAT, VERSION = "fusery.bundle", 4

_INDEX, _WEIGHTS = "index.json", "weights.safetensors"
_HOW_TO_MAKE_ONE = "write one with build.save or fusery pull"
_ALIGNMENT = 64
_CHECKSUM_BYTES = 64  # the zip's comment, which is the last thing in it
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra fields
_EXTRA_FIELD, _PADDING_FIELD_ID, _ZIP64_FIELD_BYTES = struct.Struct("<HH"), 0xD935, 20


@dataclass(frozen=True)
class Variant:
    """A model at one set of shapes."""

    binding: Binding
    artifacts: Mapping[str, Artifact]  # by target


@dataclass(frozen=True)
class Contents:
    variants: Sequence[Variant]
    attachments: Mapping[str, bytes]  # such as signatures
    weights: Mapping[str, Array]
    tied: dict[str, str]  # further names of those weights
    weights_digest: str | None = None  # of a file that was read


def write(path: files.PathLike, contents: Contents) -> None:
    with files.replacing(path) as file:
        place = _write_zip(contents, file)
        file.flush()
        with mmap.mmap(file.fileno(), 0) as content:
            content[-_CHECKSUM_BYTES:] = _checksum(content, place)


def read(path: files.PathLike) -> Contents:
    content = files.mapped(path)
    members = _members(content)
    if _INDEX not in members:
        raise FormatError("it is a zip, but not a .fsy file", hint=_HOW_TO_MAKE_ONE)
    if _checksum(content, members.get(_WEIGHTS)) != content[-_CHECKSUM_BYTES:]:
        raise _damaged("its checksum is wrong")
    return _decode(content, members)


def _damaged(problem: str) -> IntegrityError:
    return IntegrityError(f"the file is damaged: {problem}", hint="copy or save it again")


def _checksum(content: mmap.mmap, weights: slice | None) -> bytes:
    """Covers all but itself and the weights, whose digest is in the index."""
    skipped = weights or slice(0, 0)
    return digest(content[: skipped.start] + content[skipped.stop : -_CHECKSUM_BYTES]).encode()


def _write_zip(contents: Contents, file: BinaryIO) -> slice | None:
    """Returns where the weights lie."""
    blobs: dict[str, bytes] = {}

    def add(data: bytes) -> str:
        blobs[name := digest(data)] = data
        return name

    def add_artifact(artifact: Artifact) -> str:
        for role in artifact.manifest.blobs:
            add(artifact.blob(role))
        return add(artifact.manifest.to_bytes())

    version = max((variant.binding.version for variant in contents.variants), default=1)
    index: dict[str, Any] = {"format": FORMAT, "version": version, "weights": None}
    index["attachments"] = {name: add(data) for name, data in contents.attachments.items()}
    index["variants"] = [
        {
            "binding": variant.binding.to_data(),
            "manifests": {target: add_artifact(a) for target, a in variant.artifacts.items()},
        }
        for variant in contents.variants
    ]
    index["tied"] = contents.tied
    place = None
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = b"0" * _CHECKSUM_BYTES
        if contents.weights:
            chunks = WeightsFile(contents.weights).chunks()
            place, index["weights"] = _write_weights(archive, chunks)
        for name, data in sorted(blobs.items()):
            archive.writestr(zipfile.ZipInfo(f"blobs/{name}"), data)
        archive.writestr(zipfile.ZipInfo(_INDEX), canonical_json(index))
    return place


def _write_weights(
    archive: zipfile.ZipFile, chunks: Iterable[bytes | memoryview]
) -> tuple[slice, str]:
    """Write the first member, padded so that its data is aligned. Returns its place and digest."""
    unpadded = _LOCAL_HEADER.size + len(_WEIGHTS) + _EXTRA_FIELD.size + _ZIP64_FIELD_BYTES
    padding = -unpadded % _ALIGNMENT
    info = zipfile.ZipInfo(_WEIGHTS)
    info.extra = _EXTRA_FIELD.pack(_PADDING_FIELD_ID, padding) + bytes(padding)
    total = hashlib.sha256()
    with archive.open(info, "w", force_zip64=True) as member:
        for chunk in chunks:
            total.update(chunk)
            member.write(chunk)
    return slice(unpadded + padding, unpadded + padding + info.file_size), total.hexdigest()


def _members(content: mmap.mmap) -> dict[str, slice]:
    """Where each member's data lies. Nothing is ever decompressed."""
    if content[:4] != b"PK\3\4":
        raise FormatError("it is not a .fsy file", hint=_HOW_TO_MAKE_ONE)
    members = {}
    try:
        with zipfile.ZipFile(content) as archive:  # type: ignore[call-overload]
            for info in archive.infolist():
                lengths = _LOCAL_HEADER.unpack_from(content, info.header_offset)
                start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
                members[info.filename] = slice(start, start + info.compress_size)
    except (zipfile.BadZipFile, struct.error, NotImplementedError, OverflowError, ValueError):
        raise _damaged("it is cut short, or its table of contents is unreadable") from None
    return members


def _decode(content: mmap.mmap, members: Mapping[str, slice]) -> Contents:
    index = parse_json(content[members[_INDEX]], "its index")
    check_version(index, FORMAT, VERSION)
    blobs: dict[str, bytes] = {}

    def blob(name: Any) -> bytes:
        if name not in blobs:
            blobs[name] = content[members[f"blobs/{expect_digest(name)}"]]
            if digest(blobs[name]) != name:
                raise _damaged(f"blob {name[:12]} does not match its digest")
        return blobs[name]

    def artifact(target: str, name: Any, binding: Binding) -> Artifact:
        manifest = Manifest.from_bytes(blob(name))
        if manifest.target != target:
            raise _damaged(f"it lists a {manifest.target} build as {target}")
        check_binding(manifest, binding)
        return Artifact(manifest, {each: blob(each) for each in manifest.blobs.values()})

    variants = []
    for item in expect(index["variants"], list):
        binding = Binding.from_data(item["binding"])
        artifacts = {t: artifact(t, name, binding) for t, name in item["manifests"].items()}
        variants.append(Variant(binding, artifacts))
    if not variants:
        raise FormatError("it holds no builds")
    attachments = {name: blob(each) for name, each in index["attachments"].items()}
    if index["weights"] is None and _WEIGHTS not in members:
        return Contents(variants, attachments, {}, index["tied"])
    data = np.frombuffer(content, np.uint8)[members[_WEIGHTS]]
    if mapped_digest(data) != index["weights"]:
        raise _damaged("the weights do not match their digest")
    return Contents(variants, attachments, view(data), index["tied"], index["weights"])
