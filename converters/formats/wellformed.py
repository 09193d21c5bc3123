"""Whether DALI will read a file as Pillow did.

Pillow forgives damage that stops DALI's decoders, and with them a whole pipeline. The two also
differ on some colour spaces. Only files that pass these stricter checks keep their bytes; the rest
are encoded anew from Pillow's pixels.
"""

import struct
import zlib

_FRAMES = {0xC0, 0xC1, 0xC2}  # Huffman-coded: baseline, extended, progressive
_TABLES_AND_NOTES = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
#: Comments, and application segments other than JFIF's and Adobe's, which tell the colour space.
_METADATA = {0xFE, *range(0xE1, 0xEE), 0xEF}
_SCAN = 0xDA
#: 4:4:4, 4:4:0, 4:2:2, 4:2:0, 4:1:1 and 4:1:0, as the first component's sampling factors.
_SAMPLINGS = {0x11, 0x12, 0x21, 0x22, 0x41, 0x42}
_JFIF, _ADOBE = 0xE0, 0xEE
_PLAIN_CHUNKS = {*b"IHDR IDAT IEND pHYs tIME tEXt sRGB gAMA cHRM bKGD".split()}
#: With one of these, libpng makes gray from linear light, and Pillow still from the levels.
_GAMMA_CHUNKS = (b"sRGB", b"gAMA", b"cHRM")


def plain_jpeg(data: bytes) -> bool:
    """One 8-bit frame with usual subsampling, and nothing stray between the header's segments."""
    offset, frames, components = 2, 0, b""
    notes: dict[int, bytes] = {}
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker == _SCAN:
            return frames == 1 and _has_plain_colours(components, notes)
        if marker in _FRAMES:
            frame = data[offset + 4 : offset + 2 + length]
            sampling = frame[7::3]
            if not sampling or frame[0] != 8 or sampling[0] not in _SAMPLINGS:
                return False
            if any(factor != 0x11 for factor in sampling[1:]):
                return False
            frames, components = frames + 1, frame[6::3]
        elif data.startswith((b"JFIF\0", b"Adobe"), offset + 4) and marker in (_JFIF, _ADOBE):
            notes[marker] = data[offset + 4 : offset + 2 + length]
        elif marker not in _TABLES_AND_NOTES or length < 2:
            return False
        offset += 2 + length
    return False


def _has_plain_colours(components: bytes, notes: dict[int, bytes]) -> bool:
    """`components` are the frame's ids, and `notes` JFIF's and Adobe's segments."""
    has_adobe = len(notes.get(_ADOBE, b"")) >= 12
    if len(components) == 4:  # Pillow takes all CMYK as inverted, and DALI only Adobe's
        return has_adobe
    # JFIF means YCbCr. Where the ids say RGB all the same, DALI's gray goes by those.
    return len(components) in (1, 3) and not (components == b"RGB" and _JFIF in notes)


def plain_png(data: bytes) -> bool:
    """8-bit gray or RGB, with right checksums and no chunk that changes the pixels."""
    if data[24:26] not in (b"\x08\x00", b"\x08\x02"):
        return False
    view, offset = memoryview(data), 8
    while offset + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        end = offset + 8 + length
        if kind not in _PLAIN_CHUNKS:
            return False
        if zlib.crc32(view[offset + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return False
        if kind == b"IEND":
            return True
        offset = end + 4
    return False


def without_gamma(data: bytes) -> bytes:
    """A plain PNG that DALI turns gray as Pillow does."""
    header = data[: data.find(b"IDAT")]
    is_rgb = data[25] == 2
    has_gamma = any(chunk in header for chunk in _GAMMA_CHUNKS)
    return without_metadata(data) if is_rgb and has_gamma else data


def without_metadata(data: bytes) -> bytes:
    """A JPEG or PNG file with only the parts that its pixels depend on."""
    offset, kept = 0, []
    if data.startswith(b"\x89PNG"):
        offset, kept = 8, [data[:8]]
        while offset + 12 <= len(data):
            length, kind = struct.unpack_from(">I4s", data, offset)
            is_critical = kind[:1].isupper()
            if is_critical or kind == b"tRNS":
                kept.append(data[offset : offset + 12 + length])
            offset += 12 + length
    elif data.startswith(b"\xff\xd8"):
        offset, kept = 2, [data[:2]]
        while offset + 4 <= len(data) and data[offset] == 0xFF and data[offset + 1] != _SCAN:
            marker, length = struct.unpack_from(">BH", data, offset + 1)
            if marker not in _METADATA:
                kept.append(data[offset : offset + 2 + length])
            offset += 2 + length
    return b"".join([*kept, data[offset:]])
