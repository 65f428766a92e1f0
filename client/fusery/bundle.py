"""`.fsy` files: a model's artifacts, names and weights in one zip; see docs/formats.md."""

import hashlib
import mmap
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

from fusery import files, runtime, targets, vouching
from fusery.artifact import Artifact, Manifest, canonical_json, digest, expect_digest
from fusery.errors import FormatError, IntegrityError
from fusery.graph import Binding
from fusery.graph.serialize import check_version, expect, parse_json, reading
from fusery.graph.spec import Array
from fusery.runtime.loading import check_binding
from fusery.weights import WeightsFile, mapped_digest, untie, view

FORMAT, VERSION = "fusery.bundle", 1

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
class Bundle:
    variants: Sequence[Variant]
    weights: Mapping[str, Array] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # such as signatures

    @property
    def targets(self) -> tuple[str, ...]:
        """Those for which every shape was built."""
        first, *others = (variant.artifacts for variant in self.variants)
        return tuple(target for target in first if all(target in other for other in others))

    def only(self, wanted: Iterable[str]) -> "Bundle":
        """A copy with just those targets. `host` is the best one here that this machine runs."""
        kept = [targets.choose(self.targets, target) for target in wanted]
        variants = [Variant(v.binding, {t: v.artifacts[t] for t in kept}) for v in self.variants]
        return replace(self, variants=variants)

    def load(
        self,
        target: str | None = None,
        weights: Mapping[str, Any] | None = None,
        pad: Mapping[str, Any] | None = None,
    ) -> runtime.Program | runtime.ProgramSet:
        """Load every shape for a target, by default the best. `weights` replace those here."""
        target = targets.choose(self.targets, target)
        bindings = [variant.binding for variant in self.variants]
        chosen = runtime.replace_weights(bindings, self.weights, weights)
        parts = [(variant.artifacts[target], variant.binding) for variant in self.variants]
        return runtime.load_shapes(parts, chosen, pad)

    def save(self, path: files.PathLike, weights: bool = True) -> None:
        """Equal bundles give equal files."""
        with files.replacing(path) as file:
            place = _write_zip(self if weights else replace(self, weights={}), file)
            file.flush()
            with mmap.mmap(file.fileno(), 0) as content:
                content[-_CHECKSUM_BYTES:] = _checksum(content, place)

    @staticmethod
    def read(path: files.PathLike) -> "Bundle":
        """Check every byte of a file. The weights stay in it, memory-mapped."""
        content = files.mapped(path)
        with reading(str(path)):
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


def _write_zip(bundle: Bundle, file: BinaryIO) -> slice | None:
    """Returns where the weights lie."""
    blobs: dict[str, bytes] = {}

    def add(data: bytes) -> str:
        blobs[name := digest(data)] = data
        return name

    def add_artifact(artifact: Artifact) -> str:
        for role in artifact.manifest.blobs:
            add(artifact.blob(role))
        return add(artifact.manifest.to_bytes())

    index: dict[str, Any] = {"format": FORMAT, "version": VERSION, "weights": None}
    index["attachments"] = {name: add(data) for name, data in bundle.attachments.items()}
    index["variants"] = [
        {
            "binding": variant.binding.to_data(),
            "manifests": {target: add_artifact(a) for target, a in variant.artifacts.items()},
        }
        for variant in bundle.variants
    ]
    stored, index["tied"] = untie([each.binding for each in bundle.variants], bundle.weights)
    place = None
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = b"0" * _CHECKSUM_BYTES
        if stored:
            chunks = WeightsFile(stored).chunks()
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


def _decode(content: mmap.mmap, members: Mapping[str, slice]) -> Bundle:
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
    vouching.check(Bundle(variants, {}, attachments), index["weights"], index["tied"])
    if index["weights"] is None and _WEIGHTS not in members:
        return Bundle(variants, {}, attachments)
    data = np.frombuffer(content, np.uint8)[members[_WEIGHTS]]
    if mapped_digest(data) != index["weights"]:
        raise _damaged("the weights do not match their digest")
    weights = view(data)
    tied = {name: weights[first] for name, first in index["tied"].items()}
    return Bundle(variants, weights | tied, attachments)
