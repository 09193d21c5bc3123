"""Telling a user what a file really is."""

_SIGNATURES = {
    b"<!doctype html": "an HTML page",
    b"<html": "an HTML page",
    b"<?xml": "an XML document",
    b"<svg": "an SVG drawing",
    b"version https://git-lfs": "a Git LFS pointer",
    b"%pdf": "a PDF document",
    b"pk\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip file",
    b"\x00\x05\x16\x07": "a macOS resource fork",
}


def really(head: bytes) -> str:
    """A clause such as " (it is an HTML page)" for a file's first bytes, or nothing."""
    if not head:
        return " (it is empty)"
    start = head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    kinds = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    return next((f" (it is {kind})" for kind in kinds), "")


def really_at(path: object) -> str:
    with open(str(path), "rb") as file:
        return really(file.read(256))
