"""How long an audio file is.

A header's length is only a claim. Recorders and pipes leave it out, joined files have the first
one's, and a buyer can edit it. A decoder plays every packet, so those are counted too.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator

from tinytag import TinyTag, TinyTagException

from ce_gateway_pricing.counting.forms import ReadAt, Window

FORMATS = "WAV, MP3, M4A, FLAC, Ogg or WebM"
#: Enough for ten hours in packets of 20 ms.
MAX_READS = 8_000_000
#: The silence that encoders add is not the buyer's to pay for: in packets, or else in seconds.
MP3_PADDING, AAC_PADDING, OTHER_PADDING = 4, 2, 0.03
#: The shortest packet that encoders make, for codecs whose packets do not tell their length.
SHORTEST_PACKET = 0.0025
_BLOCK = 1 << 20

_MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MP3_KILOBITS = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
#: The milliseconds of an Opus frame, by the top five bits of its packet.
_OPUS_FRAMES = (*(10, 20, 40, 60) * 3, *(10, 20) * 2, *(2.5, 5, 10, 20) * 4)
_FLAC_FRAME = re.compile(rb"\xff[\xf8\xf9][\x10-\xff][\x00-\xaf]")
_SEGMENT, _INFO, _TRACKS, _TRACK, _CLUSTER, _GROUP = (
    *(0x18538067, 0x1549A966, 0x1654AE6B),
    *(0xAE, 0x1F43B675, 0xA0),
)
_SCALE, _NUMBER, _CODEC, _TIME, _BLOCKS = 0x2AD7B1, 0xD7, 0x86, 0xE7, (0xA1, 0xA3)
_MP4_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf")


def audio_seconds(read_at: ReadAt, span: range) -> float:
    """More than zero. Raises ValueError. It blocks, so call it in a thread."""
    try:
        seconds = _seconds(Window(read_at, span, MAX_READS))
    except (TinyTagException, struct.error, LookupError, ArithmeticError) as error:
        raise ValueError(str(error)) from None
    if not seconds > 0:
        raise ValueError("it has no audio")
    return seconds


def _seconds(file: Window) -> float:
    head = file.read(12)
    if head[:4] == b"RIFF" and head[8:] == b"WAVE":
        return _wav(file)
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _unpadded(_webm(file), OTHER_PADDING)
    file.seek(0)
    tag = TinyTag.get(file_obj=file, tags=False)
    claimed, rate, start = tag.duration or 0, tag.samplerate or 0, 0
    if head[:3] == b"ID3":
        start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
    file.seek(start)
    if (magic := file.read(4)) == b"fLaC":
        return max(claimed, _flac_samples(file) / rate)
    if magic == b"OggS":
        return _unpadded(max(claimed, _ogg(file, start)), OTHER_PADDING)
    if head[4:8] == b"ftyp":
        packet = 1024 / rate  # AAC's, which is the shortest.
        return _unpadded(max(claimed, _mp4_packets(file) * packet), AAC_PADDING * packet)
    return _mp3(file, start)  # With no header of its own, its claim is only a guess.


def _unpadded(seconds: float, padding: float) -> float:
    return max(seconds - padding, seconds / 2)


def _wav(file: Window) -> float:
    """By the file's size, since a writer that cannot seek leaves the lengths in it wrong."""
    per_second = 0
    while (chunk := struct.unpack("<4sI", file.read(8)))[0] != b"data":
        after = file.tell() + chunk[1] + chunk[1] % 2
        if chunk[0] == b"fmt ":
            codec, channels, rate, _, align, bits = struct.unpack("<HHIIHH", file.read(16))
            if codec == 0xFFFE:
                codec = struct.unpack("<8xH", file.read(10))[0]
            is_plain = codec in (1, 3) or (codec in (6, 7) and bits == 8)
            if per_second or not is_plain or align != channels * -(-bits // 8):
                raise ValueError("it is a WAV file with compressed audio")
            per_second = rate * align
        file.seek(after)
    left = file.size - file.tell()
    # A few bytes after the samples are tags.
    return (chunk[1] if 0 <= left - chunk[1] < per_second else left) / per_second


def _mp3(file: Window, at: int) -> float:
    seconds, packet, audio, start = 0.0, 0.0, 0, at
    while at + 4 <= file.size:
        file.seek(at)
        sync, second, third, _ = file.read(4)
        version, place = second >> 3 & 3, third >> 2 & 3
        kilobits = _MP3_KILOBITS[version == 3][third >> 4]
        if sync != 0xFF or second & 0xE6 != 0xE2 or version == 1 or place == 3 or not kilobits:
            if (at := at + 1) - start - audio > (file.size - start) // 10 + 1024:
                raise ValueError("too much of it is not MP3")
            continue
        rate, samples = _MP3_RATES[version][place], 1152 if version == 3 else 576
        size = samples * 125 * kilobits // rate + (third >> 1 & 1)
        packet = samples / rate
        seconds, audio, at = seconds + packet, audio + size, at + size
    return _unpadded(seconds, MP3_PADDING * packet)


def _flac_samples(file: Window) -> int:
    """Frames have no length, so each is found by its header, and that by its checksum."""
    in_order = others = found = expected = 0
    tail = b""
    while tail or file.tell() < file.size:
        block = tail + file.read(_BLOCK)
        end = len(block) - 16 if file.tell() < file.size else len(block)
        for match in _FLAC_FRAME.finditer(block, 0, end + 3):
            if (found := found + 1) > MAX_READS // 8:
                raise ValueError("it has too many frames")
            number, size = _flac_frame(block[match.start() : match.start() + 16])
            if size and number == expected:
                in_order += size
                expected += size if match[0][1] & 1 else 1
            else:
                others += size
        tail = block[end:]
    # Audio can look like a header by chance, but only now and then.
    return in_order + others * (others > in_order // 100 + 2 * 65536)


def _flac_frame(head: bytes) -> tuple[int, int]:
    """Its number and its samples, or zeros if it is no header."""
    head = head.ljust(16, b"\0")
    ones = 8 - (head[4] ^ 0xFF).bit_length()
    number, at = head[4] & 0x7F >> ones, 4 + max(ones, 1)
    for byte in head[5:at]:
        number = number << 6 | byte & 0x3F
    code, rate = divmod(head[2], 16)
    extra = code - 5 if code in (6, 7) else 0
    size = int.from_bytes(head[at : at + extra]) + 1
    if not extra:
        size = 192 if code == 1 else 144 << code if code < 6 else 1 << code
    checksum = 0
    for byte in head[: at + extra + (rate == 12) + 2 * (rate in (13, 14)) + 1]:
        checksum ^= byte
        for _ in range(8):
            checksum = (checksum << 1 ^ 7 * (checksum >> 7)) & 0xFF
    return (0, 0) if checksum else (number, size)


def _opus(packet: bytes) -> float:
    frames = (1, 2, 2, packet[-1] & 63)[packet[0] & 3]
    return frames * _OPUS_FRAMES[packet[0] >> 3] / 1000


def _ogg(file: Window, at: int) -> float:
    """Each stream of it, whether they follow one another or not."""
    seconds, rates, positions = 0.0, dict[int, int](), dict[int, int]()
    packets = Counter[int]()
    while at + 27 <= file.size:
        file.seek(at)
        magic, flags, position, stream, count = struct.unpack("<4sxBqI8xB", file.read(27))
        if magic != b"OggS":
            if file.size - at > 1024:
                raise ValueError("it has bytes between its pages")
            break
        sizes = file.read(count)
        page, offset, begins = file.read(sum(sizes)), 0, not flags & 1
        at = file.tell()
        if flags & 2:
            seconds += _ogg_stream(rates, positions, packets, stream)
            rates[stream] = _ogg_rate(page)
        for size in sizes:
            if begins and size:
                packets[stream] += 1
                if not rates[stream] and packets[stream] > 2:
                    seconds += _opus(page[offset : offset + min(size, 2)])
            offset, begins = offset + size, size < 255
        positions[stream] = max(position, positions.get(stream, 0))
        if len(rates) > 1000 or packets.total() > MAX_READS:
            raise ValueError("it has too many streams or packets")
    return seconds + sum(_ogg_stream(rates, positions, packets, each) for each in list(rates))


def _ogg_rate(first: bytes) -> int:
    """Zero for Opus, whose packets tell their own length."""
    if first.startswith(b"\x01vorbis") and (rate := int.from_bytes(first[12:16], "little")):
        return rate
    if first.startswith(b"\x7fFLAC") and (rate := int.from_bytes(first[27:30]) >> 4):
        return rate
    if not first.startswith(b"OpusHead"):
        raise ValueError("it is not Opus, Vorbis or FLAC")
    return 0


def _ogg_stream(
    rates: dict[int, int], positions: dict[int, int], packets: Counter[int], stream: int
) -> float:
    """Ends a stream, and returns the seconds that its packets have not told."""
    rate, position, count = rates.pop(stream, 0), positions.pop(stream, 0), packets.pop(stream, 0)
    return max(position / rate, count * SHORTEST_PACKET) if rate else 0


def _mp4_packets(file: Window) -> int:
    packets, sounds, track = Counter[bytes](), set(), b""
    for kind, start in _mp4_boxes(file):
        if kind == b"tkhd":
            track = start[20:24] if start[0] else start[12:16]
        elif kind == b"tfhd":
            track = start[4:8]
        elif kind == b"hdlr" and start[8:12] == b"soun":
            sounds.add(track)
        elif kind in (b"stsz", b"stz2", b"trun"):
            packets[track] += int.from_bytes(start[4:8] if kind == b"trun" else start[8:12])
        if len(packets) + len(sounds) > 1000:
            raise ValueError("it has too many tracks")
    if not (count := sum(packets[each] for each in sounds)):
        raise ValueError("it has no audio")
    return count


def _mp4_boxes(file: Window) -> Iterator[tuple[bytes, bytes]]:
    """Each box's type and first bytes, in the file's order."""
    at = 0
    while at + 8 <= file.size:
        file.seek(at)
        size, kind = struct.unpack(">I4s", file.read(8))
        size = int.from_bytes(file.read(8)) if size == 1 else size or file.size - at
        if kind in _MP4_PARENTS:
            at = file.tell()
        else:
            yield kind, file.read(24)
            at += max(size, 8)


def _webm(file: Window) -> float:
    """Browsers write no length, so this goes by the blocks of its audio tracks."""
    scale, track, cluster, last, seconds = 1_000_000, 0, 0, 0, 0.0
    codecs: dict[int, bytes] = {}
    codec, is_timed = b"", False
    file.seek(0)
    while file.tell() + 2 <= file.size:
        kind, size = _ebml_number(file, with_marker=True), _ebml_number(file)
        if kind == _TRACK:
            track, codec = 0, b""
        if kind in (_SEGMENT, _INFO, _TRACKS, _TRACK, _CLUSTER, _GROUP):
            continue
        if (after := file.tell() + size) > file.size + 4096:
            raise ValueError("it is cut off")
        if kind == _SCALE:
            scale = int.from_bytes(file.read(size))
        elif kind == _TIME:
            cluster = int.from_bytes(file.read(size))
        elif kind in (_NUMBER, _CODEC) and len(codecs) < 1000:
            value = file.read(size)
            track, codec = (int.from_bytes(value), codec) if kind == _NUMBER else (track, value)
            codecs[track] = max(codec, codecs.get(track, b""), key=lambda each: each[:2] == b"A_")
        elif kind in _BLOCKS and (its := codecs[_ebml_number(file)]).startswith(b"A_"):
            time, flags, start = struct.unpack(">hB2s", file.read(5).ljust(5, b"\0"))
            last = max(last, cluster + time)
            if its.startswith(b"A_OPUS") and not flags & 6:
                seconds += _opus(start)
            else:  # A laced block has several packets.
                seconds += SHORTEST_PACKET * (start[0] + 1 if flags & 6 else 1)
                is_timed = True
        file.seek(after)
    return max(seconds, is_timed * last * scale / 1e9)


def _ebml_number(file: Window, with_marker: bool = False) -> int:
    first = file.read(1)
    if (more := 8 - first[0].bit_length()) > 7:
        raise ValueError("it has a bad number")
    number = int.from_bytes(first + file.read(more)) if more else first[0]
    return number if with_marker else number ^ 1 << 7 * (more + 1)
