"""`audit` and its report."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dali_pipes.aliases import JsonObject, StrPath
from dali_pipes.errors import OptionError, listing, plain
from dali_pipes.store import Store, as_store, kind_in
from dali_pipes.text_tables import as_text
from dali_pipes.tools import pages
from dali_pipes.tools.audit import matching, page, pixels
from dali_pipes.tools.audit.findings import (
    Findings,
    Group,
    Picture,
    classes_of,
    sections,
    sizes_of,
    summary,
)

#: An image is flat if its levels, or those of its thumbnail, deviate by less than this.
_FLAT_IMAGE, _FLAT_THUMBNAIL = 4.0, 0.75
_GROUPS_PRINTED = 5


class Audit(Findings):
    """What `audit` has found. It prints as a report."""

    def to_dict(self) -> JsonObject:
        """The findings, as JSON can hold them.

        `mean` and `std` are the first store's, over all its pixels, for each channel, in [0, 1].
        `classes` and `sizes` are its too. `duplicates`, `conflicts` and `leaks` are lists of groups
        of file names, and `flat` is a list of file names. `rows` has the same four, with a pair
        (store's number, row) in place of each name.
        """
        groups = {"duplicates": self.duplicates, "conflicts": self.conflicts, "leaks": self.leaks}
        first = self.stores[0]
        return {
            "stores": [{"path": one.source.title, "samples": len(one)} for one in self.stores],
            "mean": self.mean,
            "std": self.std,
            "classes": classes_of(first),
            "sizes": sizes_of(first),
            **{key: list(map(_names, found)) for key, found in groups.items()},
            "flat": _names(self.flat),
            "rows": {
                **{key: list(map(_rows, found)) for key, found in groups.items()},
                "flat": _rows(self.flat),
            },
        }

    def save_html(self, path: StrPath) -> None:
        """Write a page that shows the pictures side by side, as one file that loads nothing else.

        Args:
            path: The file. Its folder is made if needed.
        """
        pages.write(path, page.html(self))

    def __repr__(self) -> str:
        blocks = [as_text(summary(self))]
        for title, meaning, groups in sections(self):
            lines = [f"  {plain(listing(_names(group), 4))}" for group in groups[:_GROUPS_PRINTED]]
            if len(groups) > len(lines):
                lines.append(f"  and {len(groups) - len(lines):,} more")
            if lines:
                blocks.append("\n".join([f"{title}. {meaning}", *lines]))
        return "\n\n".join(blocks)


def audit(store: Store | StrPath, *others: Store | StrPath) -> Audit:
    """Measure a dataset, and find its duplicates, conflicting labels and leaks between splits.

    It reads each image once, on the CPU. Resized and recompressed copies count as one picture.

    Args:
        store: A `Store` of images, a view of one, or its path.
        *others: Further splits. A picture that is in two of all these is a leak.

    Examples:
        >>> report = dp.audit(train, val)
        >>> report.save_html("audit.html")
    """
    stores = [as_store(one) for one in (store, *others)]
    for one in stores:
        images = one.source.images
        if images.is_video or images.form.is_dense:
            raise OptionError(
                f"audit is for 8-bit images, but {one.source.title} holds {images.form.contents}."
            )
    measured = [pixels.measured(one) for one in stores]
    is_flat = np.concatenate(list(map(_are_flat, stores, measured)))
    gray = np.concatenate([found.gray for found in measured])
    colours = np.concatenate([found.colours for found in measured])
    copies = matching.copies(gray, colours, np.flatnonzero(~is_flat))
    groups = [_pictures(stores, rows) for rows in copies]

    area = int(stores[0].sizes.prod(1, dtype=np.int64).sum())
    mean = measured[0].sums.sum(0, dtype=float) / area
    variance = measured[0].squares.sum(0, dtype=float) / area - mean**2
    return Audit(
        stores,
        mean=(mean / 255).tolist(),
        std=(np.sqrt(variance.clip(0)) / 255).tolist(),
        duplicates=[part for group in groups for part in _within_each_store(group)],
        conflicts=[group for group in groups if len({one.label for one in group} - {None}) > 1],
        leaks=[group for group in groups if len({one.store for one in group}) > 1],
        flat=_pictures(stores, np.flatnonzero(is_flat)),
    )


def _are_flat(store: Store, found: pixels.Pixels) -> np.ndarray:
    areas = store.sizes.prod(1, dtype=np.int64)[:, None]
    variances = found.squares / areas - (found.sums / areas) ** 2
    has_one_colour = variances.max(1) < _FLAT_IMAGE**2
    return np.asarray(has_one_colour | (matching.contrast_of(found.gray) < _FLAT_THUMBNAIL))


def _pictures(stores: Sequence[Store], rows: np.ndarray) -> Group:
    """`rows` count through all stores."""
    pictures = []
    for row in rows.tolist():
        number = 0
        while row >= len(stores[number]):
            row, number = row - len(stores[number]), number + 1
        store = stores[number]
        pictures.append(Picture(number, row, store.filename(row), _label(store, row)))
    return pictures


def _label(store: Store, row: int) -> str | None:
    """By name, since stores may number their classes differently."""
    main = kind_in(store.source, store.source.default_target[0])
    classes = main.field.classes
    if not (main.field.annotated and (main.is_class or (main.field.kind == "array" and classes))):
        return None
    (value,) = main.column(store.source, np.array([row]))
    labels = [int(value)] if main.is_class else np.flatnonzero(value > 0).tolist()
    names = [classes[label] if classes else str(label) for label in labels if label >= 0]
    return ", ".join(sorted(names)) or None


def _within_each_store(group: Group) -> list[Group]:
    counts = Counter(picture.store for picture in group)
    repeating = [store for store, count in counts.items() if count > 1]
    return [[picture for picture in group if picture.store == store] for store in repeating]


def _names(group: Group) -> list[str]:
    return [picture.filename for picture in group]


def _rows(group: Group) -> list[list[int]]:
    return [[picture.store, picture.row] for picture in group]
