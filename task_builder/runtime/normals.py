"""Standard normal draws in float64, from random bits. They need only NumPy, since a site may have no SciPy.

TensorFlow's own come from too few bits: its float32 draws lie on a lattice that survives into the weights, and
shows whether a participant took part.
"""

from collections.abc import Callable, Sequence

import numpy as np

WORDS = 3  # Of 64 random bits, for each draw.
LOW_BITS = (1 << 63) - 1
_BLOCK = 1 << 18  # Draws whose bits are taken together. It decides what a seed gives.
_PART = 1 << 14  # Draws that are computed together. Their temporaries stay in the processor's cache.

# Φ⁻¹ as three quotients of polynomials, good to 1e-16: Wichura's algorithm AS 241, Applied Statistics 37 (1988).
# Each pair is the numerator's and the denominator's coefficient, from the highest power down.
_CENTER = (
    (2509.0809287301227, 5226.495278852854),
    (33430.57558358813, 28729.085735721943),
    (67265.7709270087, 39307.89580009271),
    (45921.95393154987, 21213.794301586597),
    (13731.69376550946, 5394.196021424751),
    (1971.5909503065513, 687.1870074920579),
    (133.14166789178438, 42.31333070160091),
    (3.3871328727963665, 1.0),
)
_TAIL = (
    (0.0007745450142783414, 1.0507500716444169e-09),
    (0.022723844989269184, 0.0005475938084995345),
    (0.2417807251774506, 0.015198666563616457),
    (1.2704582524523684, 0.14810397642748008),
    (3.6478483247632045, 0.6897673349851),
    (5.769497221460691, 1.6763848301838038),
    (4.630337846156546, 2.053191626637759),
    (1.4234371107496835, 1.0),
)
_FAR_TAIL = (
    (2.0103343992922881e-07, 2.0442631033899397e-15),
    (2.7115555687434876e-05, 1.421511758316446e-07),
    (0.0012426609473880784, 1.8463183175100548e-05),
    (0.026532189526576124, 0.0007868691311456133),
    (0.29656057182850487, 0.014875361290850615),
    (1.7848265399172913, 0.1369298809227358),
    (5.463784911164114, 0.599832206555888),
    (6.657904643501103, 1.0),
)


def standard_normals(size: int, random_bytes: Callable[[int], bytes | memoryview]) -> np.ndarray:
    """189 bits make u in (0, 1), another gives the sign, and the size is −Φ⁻¹(u/2).

    So a draw has all of float64's precision unless u is below 2⁻¹³⁶, which is 13.5 standard deviations out.
    """
    draws = np.empty(size)
    for start in range(0, size, _BLOCK):
        block = draws[start : start + _BLOCK]
        words = np.frombuffer(random_bytes(8 * WORDS * block.size), "<i8").reshape(WORDS, -1)
        for first in range(0, block.size, _PART):
            part = words[:, first : first + _PART]
            np.copysign(_upper_quantiles(_halves(part)), part[0], out=block[first : first + _PART])
    return draws


def _halves(words: np.ndarray) -> np.ndarray:
    """u/2. The later words change it only if the first is small: otherwise float64 has no room for them."""
    high = (words[0] & LOW_BITS).astype(np.float64)
    small = np.flatnonzero(high < 2.0**53)
    middle, low = (words[1:, small] & LOW_BITS).astype(np.float64)
    high[small] += (middle + (low + 0.5) * 2.0**-63) * 2.0**-63
    return high * 2.0**-64


def _upper_quantiles(tails: np.ndarray) -> np.ndarray:
    """−Φ⁻¹, of numbers in (0, ½]."""
    distance = 0.5 - tails
    found = distance * _quotient(_CENTER, 0.180625 - distance * distance)
    outer = np.flatnonzero(distance > 0.425)
    depth = np.sqrt(-np.log(tails[outer]))
    found[outer] = _quotient(_TAIL, depth - 1.6)
    if (is_far := depth > 5).any():
        found[outer[is_far]] = _quotient(_FAR_TAIL, depth[is_far] - 5)
    return found


def _quotient(coefficients: Sequence[tuple[float, float]], x: np.ndarray) -> np.ndarray:
    """By Horner's rule, for both polynomials at once and in place."""
    first, second, *rest = np.array(coefficients)[:, :, np.newaxis]
    both = first * x
    both += second
    for pair in rest:
        both *= x
        both += pair
    return both[0] / both[1]
