"""How long a Vorbis packet is. It names a mode, and only the end of the setup header has those."""

from collections.abc import Callable


class _Bits:
    """A reader of bits, from each byte's low bit up. `spend` bounds how many reads it makes."""

    def __init__(self, data: bytes, spend: Callable[[int], None]) -> None:
        self._data, self._spend, self._at = data, spend, 0

    def skip(self, count: int) -> None:
        self._at += count

    def read(self, count: int) -> int:
        self._spend(1)
        start, shift = divmod(self._at, 8)
        self._at += count
        if self._at > 8 * len(self._data):
            raise ValueError("its Vorbis header is cut off")
        return int.from_bytes(self._data[start : start + 5], "little") >> shift & (1 << count) - 1


class Vorbis:
    """The timer of a stream's packets, from its first and third headers. Raises ValueError."""

    def __init__(self, first: bytes, setup: bytes, spend: Callable[[int], None]) -> None:
        if not (first.startswith(b"\x01vorbis") and setup.startswith(b"\x05vorbis")):
            raise ValueError("it lacks a Vorbis header")
        channels = first[11]
        rate = int.from_bytes(first[12:16], "little")
        short, long = ((1 << power) / 2 / rate for power in (first[28] & 15, first[28] >> 4))
        are_long = _modes(_Bits(setup[7:], spend), channels)
        self._seconds = [long if each else short for each in are_long]
        self._mask = (1 << (len(are_long) - 1).bit_length()) - 1

    def seconds(self, packet: bytes) -> float:
        if packet[0] & 1:
            raise ValueError("it has a Vorbis header among its audio")
        return self._seconds[packet[0] >> 1 & self._mask]


def _modes(bits: _Bits, channels: int) -> list[int]:
    """Whether each mode has long blocks. No part states its size, so all are walked through."""
    for _ in range(bits.read(8) + 1):
        _skip_codebook(bits)
    bits.skip(16 * (bits.read(6) + 1))
    for _ in range(bits.read(6) + 1):
        _skip_floor(bits)
    for _ in range(bits.read(6) + 1):
        _skip_residue(bits)
    for _ in range(bits.read(6) + 1):
        _skip_mapping(bits, channels)
    modes = []
    for _ in range(bits.read(6) + 1):
        modes.append(bits.read(1))
        bits.skip(40)
    if not bits.read(1):
        raise ValueError("its Vorbis header has no end")
    return modes


def _skip_codebook(bits: _Bits) -> None:
    if bits.read(24) != 0x564342:
        raise ValueError("it has a bad Vorbis codebook")
    dimensions, entries = bits.read(16), bits.read(24)
    is_ordered = bits.read(1)
    if is_ordered:
        bits.skip(5)
        left = entries
        while left > 0:
            left -= bits.read(left.bit_length())
    elif bits.read(1):  # Sparse: each entry says whether it is used.
        for _ in range(entries):
            bits.skip(5 * bits.read(1))
    else:
        bits.skip(5 * entries)
    if lookup := bits.read(4):
        bits.skip(64)
        width = bits.read(4) + 1
        root = round(entries ** (1 / dimensions))
        root -= root ** min(dimensions, 32) > entries
        bits.skip(1 + width * (root if lookup == 1 else entries * dimensions))


def _skip_floor(bits: _Bits) -> None:
    if bits.read(16) == 0:
        bits.skip(54)
        bits.skip(8 * (bits.read(4) + 1))
        return
    classes = [bits.read(4) for _ in range(bits.read(5))]
    dimensions = []
    for _ in range(max(classes, default=-1) + 1):
        dimensions.append(bits.read(3) + 1)
        subclasses = bits.read(2)
        bits.skip(8 * (bool(subclasses) + (1 << subclasses)))
    bits.skip(2)
    bits.skip(bits.read(4) * sum(dimensions[each] for each in classes))


def _skip_residue(bits: _Bits) -> None:
    bits.skip(88)
    classes = bits.read(6) + 1
    books = 0
    bits.skip(8)
    for _ in range(classes):
        books += bits.read(3).bit_count()
        books += bits.read(5).bit_count() if bits.read(1) else 0
    bits.skip(8 * books)


def _skip_mapping(bits: _Bits, channels: int) -> None:
    bits.skip(16)
    submaps = bits.read(4) + 1 if bits.read(1) else 1
    if bits.read(1):
        bits.skip((bits.read(8) + 1) * 2 * (channels - 1).bit_length())
    bits.skip(2 + 4 * channels * (submaps > 1) + 24 * submaps)
