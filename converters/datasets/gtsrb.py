"""The German Traffic Sign Recognition Benchmark."""

from pathlib import Path

from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.discovery.downloads import Download, alone_at, first_file, unpack_into
from dali_pipes.converters.formats import delimited, text
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import Field

_HOME = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
DOWNLOADS = {
    split: [Download(f"{_HOME}/{name}.zip", f"md5:{md5}", "gtsrb") for name, md5 in files]
    for split, files in {
        "train": [("GTSRB-Training_fixed", "513f3c79a4c5141765e10e952eaa2478")],
        "test": [
            ("GTSRB_Final_Test_Images", "c7e4e6327067d32654124b0fe9e82185"),
            ("GTSRB_Final_Test_GT", "fe31e9c9270bbcd7b84b7f21a9d9d9e5"),
        ],
    }.items()
}
_TRUTH = "GT-final_test.csv"
CLASSES = tuple(f"{label:05d}" for label in range(43))


def gtsrb(request: Request) -> Source:
    """43 kinds of traffic sign; splits train and test."""
    split = splits.choose(request.split, DOWNLOADS, "gtsrb")
    inside = "Training" if split == "train" else "Final_Test/Images"
    root = layouts.locate(request, "gtsrb/GTSRB", inside, DOWNLOADS[split])
    folder, truth = root / inside, None
    entries = trees.walk(folder).entries
    truth_folders = [root.parent, root, folder]
    if split == "test" and request.download and not first_file(truth_folders, [_TRUTH]):
        top = root.parent.parent
        with alone_at(request, top):
            unpack_into(request, DOWNLOADS[split][1], top, f"{root} lacks {_TRUTH}.")
    if split == "train":
        labels = {e.name: _label(e.folders[0], folder / e.folders[0]) for e in entries if e.folders}
    elif truth := first_file(truth_folders, [_TRUTH]):
        labels = _ground_truth(truth)
    else:
        warn(f"{root.parent} lacks {_TRUTH}, so every label is -1; download=True fetches it.")
        labels = {entry.name: -1 for entry in entries}
    samples = [(folder / name, {"label": label}) for name, label in labels.items()]
    fields = {"label": Field("label", CLASSES)}
    return layouts.files_source(folder, split, fields, samples, [truth] if truth else [])


def _label(cell: str, where: object) -> int:
    (label,) = text.integers([cell], 1, str(where))
    if not 0 <= label < len(CLASSES):
        raise SourceError(f"{where} has the class {label}, outside 0..{len(CLASSES) - 1}.")
    return label


def _ground_truth(path: Path) -> dict[str, int]:
    table = delimited.read(path, ["classid"])
    name, label = table.column("Filename"), table.column("ClassId")
    return {cells[name]: _label(cells[label], f"{path}, line {n},") for n, cells in table.rows}
