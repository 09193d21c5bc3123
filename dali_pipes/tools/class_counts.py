"""How much of each class a store holds."""

import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from dali_pipes.fields import Kind, Mask, Planes
from dali_pipes.progress import progress
from dali_pipes.store import DataSource, kind_in

_ROWS_AT_ONCE = 256
#: By label: how many samples have it, and how many boxes or pixels.
Counts = dict[str, Counter[int]]


def by_class(source: DataSource) -> dict[str, list[dict[str, object]]]:
    """For each field of objects or masks, a row for each class that it names or holds."""
    tables = {}
    for name, field in source.fields.items():
        kind = kind_in(source, name) if name != source.images.field and field.annotated else None
        if kind and kind.has_boxes:
            counts = _boxes(source, kind)
        elif isinstance(kind, Mask) and not isinstance(kind, Planes):
            counts = _pixels(source, kind)
        else:
            continue
        named = {
            label
            for label, class_name in enumerate(field.classes)
            if class_name not in (str(label), "__background__")
        }
        labels = sorted(named | counts["samples"].keys())
        tables[name] = [_row(kind, label, counts) for label in labels]
    return tables


def _row(kind: Kind, label: int, counts: Counts) -> dict[str, object]:
    row: dict[str, object] = {"label": label, "class": kind.class_name(label)}
    for unit, by_label in counts.items():
        row[unit] = by_label[label]
    return row


def _boxes(source: DataSource, kind: Kind) -> Counts:
    rows = np.arange(len(source))
    labels, lengths = source.read_ragged(f"{kind.stem}.labels", rows)
    pairs = np.unique([np.repeat(rows, lengths), labels], axis=1)
    return {"samples": Counter(pairs[1].tolist()), "boxes": Counter(labels.tolist())}


def _pixels(source: DataSource, kind: Kind) -> Counts:
    counts: Counts = {"samples": Counter(), "pixels": Counter()}
    with ThreadPoolExecutor() as pool, progress(f"Counting {kind.name}", len(source)) as advance:
        for start in range(0, len(source), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(source)))
            for histogram in pool.map(_histogram, source.read_files(kind.stem, rows)):
                counts["samples"].update(histogram.keys())
                counts["pixels"].update(histogram)
            advance(len(rows))
    return counts


def _histogram(file: np.ndarray) -> dict[int, int]:
    image = Image.open(io.BytesIO(file.tobytes()))
    found = (
        image.histogram() if image.mode == "L" else np.bincount(np.asarray(image).ravel()).tolist()
    )
    return {label: count for label, count in enumerate(found) if count}
