"""`manifest.json`: what a store holds, where it came from, and a checksum for each file."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from dali_pipes.aliases import JsonObject
from dali_pipes.cache import flush
from dali_pipes.errors import StoreError
from dali_pipes.fields import KINDS, Field, kind_of
from dali_pipes.fields.base import Count, MemberName
from dali_pipes.fields.objects import KEY_KINDS
from dali_pipes.fields.regions import SPARSE_TABLES
from dali_pipes.store.forms import FORMS, Form, Storage, VideoForm

FILENAME = "manifest.json"
FORMAT = "dali-pipes"
#: The version that images in place, segments and tables of crowded instance masks need.
_VERSION_3 = 3
#: What this version's converters write as `Origin.revision`.
REVISION = 2
#: The field that `Store.labels` gives, and that the shards also hold as WebDataset's `.cls`.
LABEL = "label"
#: The column of sizes before `short_side`.
ORIGINAL_SIZE = "image.original_size"
#: The column by which an update knows unchanged samples. See `converters/writing/stamps.py`.
STAMPS = "image.stamps"
#: Where images are in place: the ragged column of their paths, and the CRC-32 of each one's bytes.
PATH, CRC = "image.path", "image.crc32"
#: Starts the name of the subfolder that an update writes. Its number follows.
SEGMENT = "segment-"
#: A `.crc` file holds a CRC-32 for each block of this many bytes in the file of its name.
BLOCK = 1 << 14

Side = Annotated[int, msgspec.Meta(ge=1)]
PathParts = Annotated[list[MemberName], msgspec.Meta(min_length=1)]


class Images(msgspec.Struct, frozen=True):
    """How the pixels are stored. Sizes are upright (height, width), whatever `axes` says."""

    storage: Storage
    axes: Literal["HWC", "WHC"]
    mode: Literal["RGB", "L"]
    smallest: tuple[Side, Side]
    largest: tuple[Side, Side]

    @property
    def form(self) -> Form:
        return FORMS[self.storage]

    @property
    def is_video(self) -> bool:
        return isinstance(self.form, VideoForm)

    @property
    def field(self) -> str:
        """The name of the field that they are."""
        return "video" if self.is_video else "image"

    @property
    def size(self) -> tuple[int, int] | None:
        """The size that all images share, if there is one."""
        return self.smallest if self.smallest == self.largest else None


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was converted. File names in the store are relative to `root`."""

    name: str
    split: str | None
    root: str
    fingerprint: str
    #: What the source called the main target.
    label_column: str | None = None
    #: Set for a Hugging Face dataset, of which earlier stores hold only the label.
    all_columns: bool = False
    #: A digest of bytes from the source files, which tells a moved source from a look-alike.
    excerpt: str = ""
    #: Counts the corrections to what the converters write. See `StoreReader` and `reuse`.
    revision: int = 0


class Skipped(msgspec.Struct, frozen=True):
    """A sample that conversion left out."""

    filename: str
    reason: str


class Checksum(msgspec.Struct, frozen=True):
    size: Count
    sha256: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = 1
    length: Side
    fields: dict[str, Field]
    #: The fields that a loader gives by default.
    target: Annotated[list[str], msgspec.Meta(min_length=1)]
    #: Why a target that users may expect is not there.
    refused: dict[str, str]
    images: Images
    source: Origin
    options: JsonObject
    counts: dict[str, Count]
    skipped: list[Skipped]
    shards: list[MemberName]
    files: dict[MemberName, Checksum]
    #: The subfolder that holds the files, where they are not beside the manifest.
    folder: MemberName | None = None
    #: How often the store has been updated.
    updates: Count = 0
    #: The files that lie elsewhere, since an update has kept them: the parts of each one's path.
    kept: dict[MemberName, PathParts] = {}
    #: Files from before the first update that are needed no more.
    retired: list[PathParts] = []

    def path_of(self, name: str) -> str:
        """Where a file lies, counted from the manifest's folder."""
        if name in self.kept:
            return "/".join(self.kept[name])
        return f"{self.folder}/{name}" if self.folder else name

    def flat(self) -> "Manifest":
        """For a copy that has all files beside its manifest."""
        return msgspec.structs.replace(self, folder=None, kept={}, retired=[])

    def with_root(self, root: str) -> "Manifest":
        return msgspec.structs.replace(self, source=msgspec.structs.replace(self.source, root=root))

    @property
    def is_in_place(self) -> bool:
        """Whether some images are read from the source's own files."""
        return f"{CRC}.npy" in self.files

    @property
    def sample_files(self) -> list[str]:
        """The files that a place's shard number counts: the shards, or else the one array."""
        return self.shards or ["image.npy"]

    @property
    def identity(self) -> str:
        """A digest of the contents: equal for copies of a store, wherever they lie.

        It leaves out the original sizes, the stamps and the blocks' checksums, which not all have.
        """
        extras = (".crc", f"{ORIGINAL_SIZE}.npy", f"{STAMPS}.npy")
        names = sorted(name for name in self.files if not name.endswith(extras))
        listed = [(name, self.files[name].sha256) for name in names]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:16]


def with_version(manifest: Manifest) -> Manifest:
    """The same, with the oldest version of the format that can hold it."""
    needed = [manifest.images.form.version]
    if manifest.counts.get(SPARSE_TABLES) or manifest.is_in_place or manifest.updates:
        needed.append(_VERSION_3)
    for name, field in manifest.fields.items():
        if name == manifest.images.field:
            continue
        kind = kind_of(name, field)
        needed.append(kind.version)
        if kind.stem != name or field.dtype == "bool":  # version 1 had only plain names and numbers
            needed.append(2)
    return msgspec.structs.replace(manifest, version=max(needed))


def newest_version() -> int:
    """The newest version that can be read. It rises with any new form or kind of field."""
    of_forms = [form.version for form in FORMS.values()]
    of_kinds = [kind.version for kind in KINDS.values()]
    return max(_VERSION_3, *of_forms, *of_kinds)


def segment_prefix(number: int) -> str:
    """What the name of that update's subfolder starts with."""
    return f"{SEGMENT}{number:06d}-"


def snapshot_name(digest: str) -> str:
    """The file in which a segment keeps the manifest from before its update."""
    return f"before-{digest[:16]}.json"


def checksum(path: Path) -> Checksum:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return Checksum(path.stat().st_size, digest.hexdigest())


def block_sums(data: bytes | bytearray | memoryview) -> bytes:
    from imagecodecs import deflate_crc32  # several times as fast as zlib's

    view = memoryview(data)
    blocks = (view[start : start + BLOCK] for start in range(0, len(view), BLOCK))
    return b"".join(deflate_crc32(block).to_bytes(4, "little") for block in blocks)


def dumps(manifest: Manifest) -> bytes:
    document = msgspec.to_builtins(manifest)
    if not manifest.updates:  # the cache knows the copy of a store by these bytes
        del document["updates"], document["kept"], document["retired"]
    # json rather than msgspec: it escapes the surrogates of file names that are not UTF-8.
    return json.dumps(document, indent=1).encode()


def write(folder: Path, manifest: Manifest) -> None:
    arriving = folder / f".{FILENAME}.partial"
    arriving.write_bytes(dumps(manifest))
    flush(arriving)
    arriving.replace(folder / FILENAME)


def is_store(folder: Path) -> bool:
    """Whether this library wrote the folder, in any version."""
    try:
        _document(_bytes_in(folder), folder)
    except StoreError:
        return False
    return True


def read(folder: Path) -> Manifest:
    return parse(_bytes_in(folder), folder)


def parse(data: bytes, store: object) -> Manifest:
    document = _document(data, store)
    version = document.get("version")
    if isinstance(version, int) and version > newest_version():
        raise StoreError(
            f"{store} has store format version {version}, which is newer than this dali-pipes "
            f"reads (version {newest_version()}); upgrade dali-pipes."
        )
    try:
        manifest = msgspec.convert(document, Manifest)
        _check_names(manifest)
        return manifest
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise StoreError(f"{store}/{FILENAME} is damaged: {error}. Convert again.") from None


def _check_names(manifest: Manifest) -> None:
    """Raise if the manifest refers to something that it lacks, or that this version does."""
    has_targets = set(manifest.target) <= manifest.fields.keys()
    has_shards = set(manifest.shards) <= manifest.files.keys()
    if not (has_targets and has_shards):
        raise msgspec.ValidationError("it names a target or a shard that it does not list")
    for field in manifest.fields.values():
        of_keys = {key.kind for key in field.keys.values()}
        if unknown := ({field.kind} - KINDS.keys()) | (of_keys - KEY_KINDS.keys()):
            raise msgspec.ValidationError(f"it has a field of unknown kind {min(unknown)!r}")


def _bytes_in(folder: Path) -> bytes:
    if not folder.exists():
        raise StoreError(f"{folder} does not exist; make a store there with dali_pipes.convert.")
    if not (folder / FILENAME).is_file():
        raise StoreError(
            f"{folder} is not a store: it has no {FILENAME}. Make one with dali_pipes.convert."
        )
    try:
        return (folder / FILENAME).read_bytes()
    except OSError as error:
        raise StoreError(f"{folder / FILENAME} cannot be read: {error.strerror}.") from None


def _document(data: bytes, store: object) -> JsonObject:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{store}/{FILENAME} cannot be read: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StoreError(f"{store} is not a store: dali-pipes did not write its {FILENAME}.")
    return document
