"""Writing PNGs that decode quickly."""

import numpy as np


def quick_png(pixels: np.ndarray) -> bytes:
    """`H×W×C` uint8, with each row as its difference from the one above.

    Usual encoders choose the Paeth filter for photos, which a decoder must undo byte by byte.
    Pillow has no option for the filter.
    """
    from imagecodecs import PNG, png_encode

    pixels = np.ascontiguousarray(pixels)
    return bytes(png_encode(pixels, strategy=PNG.STRATEGY.HUFFMAN_ONLY, filter=PNG.FILTER.UP))
