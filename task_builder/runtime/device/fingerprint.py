"""FarmHash's Fingerprint64, by which Keras gives an unknown token its bucket.

Sums and products keep the low 64 bits right, so a value is cut to size only before it is shifted.
"""

import struct

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_WORD = 2**64 - 1


def fingerprint(data: bytes) -> int:
    size = len(data)
    return (_of_short if size <= 16 else _of_medium if size <= 64 else _of_long)(data) & _WORD


def _rotated(value: int, bits: int) -> int:
    value &= _WORD
    return value >> bits | value << 64 - bits


def _folded(value: int) -> int:
    value &= _WORD
    return value ^ value >> 47


def _joined(first: int, second: int, factor: int) -> int:
    return _folded((second ^ _folded((first ^ second) * factor)) * factor) * factor


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def _of_short(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size >= 8:
        head, tail = _words(data[:8] + data[-8:])
        head += _K2
        return _joined(_rotated(tail, 37) * factor + head, (_rotated(head, 25) + tail) * factor, factor)
    if size >= 4:
        head, tail = struct.unpack("<2I", data[:4] + data[-4:])
        return _joined(size + (head << 3), tail, factor)
    if size:
        return _folded((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2
    return _K2


def _of_medium(data: bytes) -> int:
    factor, is_wide = _K2 + 2 * len(data), len(data) > 32

    def mixed(a: int, b: int, c: int, d: int, offset: int) -> tuple[int, int]:
        first = _rotated(a + b, 43) + _rotated(c, 30) + d
        return first, _joined(first, a + _rotated(b + offset, 18) + c, factor)

    head, second, before_last, last = _words(data[:16] + data[-16:])
    head *= _K2 if is_wide else _K1
    partial, outer = mixed(head, second, last * factor, before_last * _K2, _K2)
    if not is_wide:
        return outer
    a, b, c, d = _words(data[16:32] + data[-32:-16])
    return mixed(a * factor, b, (partial + c) * factor, (outer + d) * factor, head)[1]


def _half_block(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    start = a + words[0]
    total = start + words[1] + words[2]
    return total + words[3], _rotated(b + start + words[3], 21) + _rotated(total, 44) + start


def _absorbed(state: tuple[int, ...], block: bytes, factor: int, scale: int) -> tuple[int, ...]:
    (x, y, z, v0, v1, w0, w1), words = state, _words(block)
    x = _rotated(x + y + v0 + words[1], 37) * factor ^ w1 * scale
    y = _rotated(y + v1 + words[6], 42) * factor + v0 * scale + words[5]
    z = _rotated(z + w0, 33) * factor
    halves = *_half_block(words[:4], v1 * factor, x + w0), *_half_block(words[4:], z + w1, y + words[2])
    return tuple(value & _WORD for value in (z, y, x, *halves))


def _of_long(data: bytes) -> int:
    seed = 81 * _K1 + 113
    state: tuple[int, ...] = (
        81 * _K2 + _words(data[:8])[0],
        seed,
        _folded(seed * _K2 + 113) * _K2,
        0,
        0,
        0,
        0,
    )
    for start in range(0, len(data) - 64, 64):
        state = _absorbed(state, data[start : start + 64], _K1, 1)
    x, y, z, v0, v1, w0, w1 = state
    factor = _K1 + 2 * (z & 0xFF)
    w0 += (len(data) - 1) % 64
    x, y, z, v0, v1, w0, w1 = _absorbed((x, y, z, v0 + w0, v1, v0 + 2 * w0, w1), data[-64:], factor, 9)
    return _joined(_joined(v0, w0, factor) + _folded(y) * _K0 + z, _joined(v1, w1, factor) + x, factor)
