"""Finding the thumbnails that show one picture, in about linear time.

Each thumbnail is hashed by the sides of random planes on which its coarse pattern lies. Sorted by
that hash, copies are likely to be neighbours. Only neighbours are compared, under several hashes.
"""

import numpy as np
from scipy.fft import idctn
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from dali_pipes.tools.audit.pixels import SIDE

_HASHES, _BITS, _NEIGHBOURS = 16, 32, 2
#: The pattern is that of the lowest so many frequencies in each direction.
_FREQUENCIES = 8
#: The root mean square by which two copies' thumbnails may differ: in levels of gray, as a share
#: of their own contrast, and in levels of colour.
_MOST_GRAY, _MOST_OF_CONTRAST, _MOST_COLOUR = 3.0, 0.12, 5.0
_AT_ONCE = 16_384


def contrast_of(gray: np.ndarray) -> np.ndarray:
    """Each thumbnail's standard deviation."""
    parts = range(0, len(gray), _AT_ONCE)
    return np.concatenate([gray[start : start + _AT_ONCE].std(1, np.float32) for start in parts])


def copies(gray: np.ndarray, colours: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The groups of two or more among these rows, each sorted, in the order of their first."""
    if len(rows) < 2:
        return []
    contrast, pairs = contrast_of(gray), []
    for hashes in _hashes(gray)[rows].T:
        line = rows[hashes.argsort(kind="stable")]
        for distance in range(1, _NEIGHBOURS + 1):
            neighbours = np.column_stack([line[:-distance], line[distance:]])
            for start in range(0, len(neighbours), _AT_ONCE):
                pairs.append(_alike(neighbours[start : start + _AT_ONCE], gray, colours, contrast))
    firsts, seconds = np.concatenate(pairs).T
    links = coo_matrix((np.ones(len(firsts), bool), (firsts, seconds)), (len(gray), len(gray)))
    _, pictures = connected_components(links, directed=False)
    groups: dict[int, list[int]] = {}
    for row in np.union1d(firsts, seconds).tolist():
        groups.setdefault(pictures[row], []).append(row)
    return list(map(np.array, groups.values()))


def _hashes(gray: np.ndarray) -> np.ndarray:
    """`N×_HASHES` numbers."""
    # Photos are strongest in the lowest frequencies. Weighting each by itself evens that out.
    frequencies = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)))
    normals = np.random.RandomState(0).randn(_HASHES * _BITS, *frequencies.shape) * frequencies
    planes = idctn(normals, s=(SIDE, SIDE), axes=(1, 2), norm="ortho").reshape(len(normals), -1)
    planes = planes.T.astype(np.float32)
    parts = range(0, len(gray), _AT_ONCE)
    bits = [np.packbits(gray[start : start + _AT_ONCE] @ planes > 0, axis=1) for start in parts]
    return np.concatenate(bits).view(">u4").astype(np.uint32)


def _alike(
    pairs: np.ndarray, gray: np.ndarray, colours: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    """Those of the pairs that are copies. The cheap tests come first."""
    pairs = pairs[np.ptp(contrast[pairs], axis=1) <= _MOST_GRAY]
    pairs = pairs[_distances(colours, pairs) <= _MOST_COLOUR]
    limits = np.minimum(_MOST_OF_CONTRAST * contrast[pairs].min(1), _MOST_GRAY)
    return np.asarray(pairs[_distances(gray, pairs) <= limits])


def _distances(levels: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    differences = np.subtract(levels[pairs[:, 0]], levels[pairs[:, 1]], dtype=np.float32)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", differences, differences) / levels.shape[1]))
