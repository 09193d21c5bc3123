"""What converters of datasets with a fixed folder layout have in common."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dali_pipes.aliases import Keywords, StrPath
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.downloads import Download, alone_at, download_root, unpack_into
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats.archives import is_clutter
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span, Stated
from dali_pipes.errors import OptionError, SourceError, listing, one_of
from dali_pipes.fields import Field

#: torchvision's `target_type`: one name, or several.
TargetTypes = str | Sequence[str] | None


def locate(request: Request, inside: str, marker: str, downloads: Sequence[Download] | str) -> Path:
    """The folder that holds `marker`: `root/inside`, or a shorter way down that path.

    `downloads` are the archives that hold it, or the dataset's home where it cannot be fetched.
    """
    by_hand = isinstance(downloads, str)
    if by_hand and request.download and not (request.root and request.root.exists()):
        raise SourceError(f"{request.name} cannot be downloaded here; get it from {downloads}.")
    root = request.existing_root() if by_hand else download_root(request)
    parts = Path(inside).parts
    missing = f"{request.name} needs {root / inside / marker}, which does not exist."
    with nullcontext() if by_hand else alone_at(request, root):
        for start in range(len(parts) + 1):
            folder = root.joinpath(*parts[start:])
            if (folder / marker).exists():
                return folder
        if isinstance(downloads, str):
            raise SourceError(f"{missing} Check root=, or get the dataset from {downloads}.")
        for download in downloads:
            unpack_into(request, download, root, missing)
    if not (root / inside / marker).exists():
        raise SourceError(f"{missing} The downloaded archives did not hold it.")
    return root / inside


def listed_split(split: str | None, folder: Path, ignore: Iterable[str] = ()) -> tuple[str, Path]:
    """The split whose list is `folder/{split}.txt`."""
    lists = {p.stem: p for p in folder.glob("*.txt") if not is_clutter(p.name)}
    name = splits.choose(split, lists.keys() - set(ignore), folder)
    return name, lists[name]


def one_split(request: Request) -> None:
    """Refuse any split but train, for datasets that were published without splits."""
    splits.choose(request.split, ["train"], request.name)


def renamed_split(request: Request, name: str, value: str | None) -> str | None:
    """The split, from `split=` or from the argument `name` that torchvision has for it."""
    if value and request.split and splits.canonical(value) != splits.canonical(request.split):
        raise OptionError(f"{name}={value!r} contradicts split={request.split!r}; give one.")
    return value or request.split


def train_or_test(request: Request, train: bool | None) -> str:
    """The split, for datasets whose torchvision class takes a `train` flag."""
    flagged = None
    if train is not None:
        flagged = "train" if train else "test"
    return splits.choose(renamed_split(request, "train", flagged), ("train", "test"), request.name)


def chosen_targets(option: str, given: TargetTypes, names: Mapping[str, str]) -> list[str]:
    """Our field names for torchvision's `target_type`, which may also be given as ours."""
    spellings = {**{name: name for name in names.values()}, **names}
    items = [given] if isinstance(given, str) else list(given or ())
    return [spellings[one_of(option, item, spellings)] for item in items]


def files_source(
    root: Path,
    split: str | None,
    fields: Mapping[str, Field],
    samples: Sequence[tuple[Path, object]],
    annotations: Iterable[Path] = (),
    target: Sequence[str] = (),
    refused: Mapping[str, str] | None = None,
    remarks: Tally | None = None,
    unstated_exif: str = "ignore",
    **reuse_key: Any,
) -> Source:
    """A source of (image file, targets), whose targets come from the files in `annotations`.

    `unstated_exif` holds unless `reuse_key` has an `exif`.
    """
    refused = refused or {}
    samples = [(on_disk(path), targets) for path, targets in samples]
    if reuse_key.get("check_sizes") is False:
        samples = [(path, _unchecked(targets)) for path, targets in samples]
    if absent := [name for name in target if name not in fields]:
        raise SourceError(
            refused.get(absent[0])
            or f"{root} has no files for the target {absent[0]!r}; it has {listing(fields)}."
        )
    contents = Contents(
        fields,
        (sample_of(root, path, targets) for path, targets in samples),
        length=len(samples),
        target=target,
        refused=refused,
        exif=reuse_key.get("exif", unstated_exif),
        remarks=remarks or Tally(),
    )
    files = [*(path for path, _ in samples), *annotations]
    reuse_key["target"] = list(target)
    classes = {name: field.classes for name, field in fields.items()}
    return Source(root, split, files, lambda _: contents, reuse_key, classes=classes)


def _unchecked(targets: object) -> object:
    return targets.targets if isinstance(targets, Stated) else targets


def size_options(exif: str | None, check_sizes: bool) -> Keywords:
    """For `files_source`, where annotations state their images' sizes."""
    options: Keywords = {"unstated_exif": "unsure"}
    if exif:
        options["exif"] = one_of("exif", exif, ("apply", "ignore"))
    if not check_sizes:
        options["check_sizes"] = False
    return options


def sample_of(root: Path, path: Path, targets: object) -> Sample:
    return Sample(str(path).removeprefix(f"{root}/"), Span(str(path)), targets)


def given_file(root: Path, given: StrPath) -> Path:
    """A file that an option names, from the working folder or from `root`."""
    path = Path(given).expanduser()
    return (path if path.exists() else root / path).absolute()


def id_in(name: str) -> int:
    """The number in a name such as `2007_000027`; -1, for the row number, if there is none."""
    digits = name.replace("_", "")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else -1
