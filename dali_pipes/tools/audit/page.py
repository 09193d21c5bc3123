"""An audit as HTML, with the pictures of each group side by side."""

import base64
import io
from html import escape

from dali_pipes.errors import plain
from dali_pipes.tools import charts, pages
from dali_pipes.tools.audit.findings import Findings, Group, classes_of, sections, summary
from dali_pipes.wrappers.dataset import Dataset

_MOST_GROUPS, _MOST_PICTURES, _MOST_CLASSES = 100, 8, 40
_PICTURE_SIDE = 200


def html(findings: Findings) -> str:
    datasets = [Dataset(store, target="index") for store in findings.stores]
    body = [
        pages.title(
            "dali-pipes audit", "Resized and recompressed copies count as one picture.", "h1"
        ),
        pages.table((name, plain(value)) for name, value in summary(findings)),
    ]
    for title, meaning, groups in sections(findings):
        note = meaning if groups else f"{meaning} There are none."
        if len(groups) > _MOST_GROUPS:
            note += f" These are the first {_MOST_GROUPS} of {len(groups):,}."
        body.append(pages.title(title, note))
        body += [_group(group, datasets) for group in groups[:_MOST_GROUPS]]
    if findings.flat:
        body.append(pages.title("Flat images", "Blank, or nearly so."))
        body.append(_group(findings.flat, datasets))
    if classes := classes_of(findings.stores[0]):
        body += _class_chart(classes)
    return pages.document("dali-pipes audit", body)


def _group(group: Group, datasets: list[Dataset]) -> str:
    # One of each store and label comes first, since those show what is wrong.
    distinct = {(picture.store, picture.label): picture for picture in reversed(group)}
    shown = list(dict.fromkeys([*sorted(distinct.values()), *group]))[:_MOST_PICTURES]
    figures = []
    for picture in shown:
        image, _ = datasets[picture.store][picture.row]
        details = [picture.filename, picture.label, f"{image.height}×{image.width}"]
        if len(datasets) > 1:
            details.append(f"store {picture.store + 1}")
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85)
        source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        caption = "<br>".join(escape(plain(detail)) for detail in details if detail)
        figures.append(
            f'<figure><img alt="" src="{source}"><figcaption>{caption}</figcaption></figure>'
        )
    if len(group) > len(shown):
        figures.append(f"<p>and {len(group) - len(shown):,} more</p>")
    return f'<div class="group">{"".join(figures)}</div>'


def _class_chart(classes: dict[str, int]) -> list[str]:
    by_size, note = sorted(classes.items(), key=lambda pair: -pair[1]), "Of the first store."
    if len(by_size) > _MOST_CLASSES:
        half = _MOST_CLASSES // 2
        by_size = by_size[:half] + by_size[-half:]
        note = f"The {half} largest and the {half} smallest of the first store."
    bars = [charts.Bar(plain(name), count, f"{count:,}", False) for name, count in by_size]
    return [pages.title("Classes", note), charts.bars("Samples of each class", bars)]
