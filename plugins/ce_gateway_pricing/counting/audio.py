"""How long an audio file is.

A header's length is only a claim. Recorders and pipes leave it out, joined files have the first
one's, and a buyer can edit it. A decoder plays every packet, so those are counted too, at
the rate that a decoder would use. A file whose packets cannot be timed is refused.
"""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from tinytag import TinyTag, TinyTagException

from ce_gateway_pricing.counting.vorbis import Vorbis
from ce_gateway_pricing.counting.window import MAX_READ, ReadAt, Window

FORMATS = "WAV, MP3, M4A, FLAC, Ogg or WebM"
#: Enough for ten hours in packets of 20 ms.
MAX_READS = 8_000_000
MAX_TRACKS = 1000
#: The silence that encoders add is not the buyer's to pay for: in packets, or else in seconds.
MP3_PADDING, AAC_PADDING, OTHER_PADDING = 4, 2, 0.07
MOST_PADDING = 0.3
LEAST_FLAC_RATE = 4000
_BLOCK = 1 << 20

_MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MP3_KILOBITS = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
#: The milliseconds of an Opus frame, by the top five bits of its packet.
_OPUS_FRAMES = (*(10, 20, 40, 60) * 3, *(10, 20) * 2, *(2.5, 5, 10, 20) * 4)
_FLAC_FRAME = re.compile(rb"\xff[\xf8\xf9][\x10-\xff][\x00-\xaf]")
_FLAC_RATES = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
_AAC_RATES = (
    96000,
    88200,
    64000,
    48000,
    44100,
    32000,
    24000,
    22050,
    16000,
    12000,
    11025,
    8000,
    7350,
)
#: Main, LC, LTP, and the two kinds of HE-AAC. Each has 1,024 samples in a packet, at most.
_AAC_KINDS = (1, 2, 4, 5, 29)
#: The descriptors of an `esds` box, each with its length, down to the decoder's own two bytes.
_AAC_CONFIG = re.compile(
    rb"esds\0{4}\x03%b..[\0-\x1f]\x04%b[\x40\x66-\x68].{12}\x05%b(..)"
    % ((rb"[\x80-\xff]{0,3}[\0-\x7f]",) * 3),
    re.DOTALL,
)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_SEGMENT, _INFO, _TRACKS, _TRACK, _CLUSTER, _GROUP = (
    *(0x18538067, 0x1549A966, 0x1654AE6B),
    *(0xAE, 0x1F43B675, 0xA0),
)
_NUMBER, _CODEC, _HEADERS, _ENCODINGS, _BLOCKS = 0xD7, 0x86, 0x63A2, 0x6D80, (0xA1, 0xA3)
_MP4_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf", b"edts")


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
    claimed = tag.duration or 0
    rate = tag.samplerate or 0
    start = 0
    if head[:3] == b"ID3":
        start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
    file.seek(start)
    if (magic := file.read(4)) == b"fLaC":
        frames = _FlacFrames(file)
        frames.require_rate(rate)
        while block := file.read(_BLOCK):
            frames.add(block)
        return max(claimed, frames.seconds())
    if magic == b"OggS":
        return _unpadded(max(claimed, _ogg(file, start)), OTHER_PADDING)
    if head[4:8] == b"ftyp":
        seconds, padding = _mp4(file)
        return _unpadded(max(claimed, seconds), min(padding, MOST_PADDING))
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
    seconds = 0.0
    packet = 0.0
    audio = 0
    start = at
    while at + 4 <= file.size:
        file.seek(at)
        sync, second, third, _ = file.read(4)
        version = second >> 3 & 3
        place = third >> 2 & 3
        kilobits = _MP3_KILOBITS[version == 3][third >> 4]
        if sync != 0xFF or second & 0xE6 != 0xE2 or version == 1 or place == 3 or not kilobits:
            if (at := at + 1) - start - audio > (file.size - start) // 10 + 1024:
                raise ValueError("too much of it is not MP3")
            continue
        rate = _MP3_RATES[version][place]
        samples = 1152 if version == 3 else 576
        size = samples * 125 * kilobits // rate + (third >> 1 & 1)
        packet = samples / rate
        seconds = seconds + packet
        audio = audio + size
        at = at + size
    return _unpadded(seconds, MP3_PADDING * packet)


class _FlacFrames:
    """A count of FLAC frames. They have no length, so each is found by its header's checksum."""

    def __init__(self, file: Window) -> None:
        self._file, self._tail = file, b""
        self._rate = self._expected = 0
        #: Samples: of frames that come in order, of those that do not, and of those at other rates.
        self._in_order = self._others = self._foreign = 0

    def require_rate(self, rate: int) -> None:
        if rate < LEAST_FLAC_RATE or self._rate not in (0, rate):
            raise ValueError("its sample rate is too low, or changes")
        self._rate = rate

    def add(self, data: bytes) -> None:
        block = self._tail + data
        end = max(len(block) - 16, 0)
        for match in _FLAC_FRAME.finditer(block, 0, end + 3):
            self._file.spend(8)
            number, size, rate = _flac_frame(block[match.start() : match.start() + 16])
            if rate not in (0, self._rate):
                self._foreign += size
            elif size and number == self._expected:
                self._in_order += size
                self._expected += size if match[0][1] & 1 else 1
            else:
                self._others += size
        self._tail = block[end:]

    def seconds(self) -> float:
        self.add(bytes(16))
        # Audio can look like a header by chance, but only now and then.
        found = self._in_order + self._others
        by_chance = self._in_order // 100 + 2 * 65536 if found else 0
        if self._foreign > by_chance:
            raise ValueError("its frames have another sample rate than its header")
        is_by_chance = self._in_order and self._others <= by_chance
        samples = self._in_order if is_by_chance else found
        return samples and samples / self._rate


def _flac_frame(head: bytes) -> tuple[int, int, int]:
    """Its number, its samples, and its rate if it has its own. Zeros if it is no header."""
    head = head.ljust(16, b"\0")
    ones = 8 - (head[4] ^ 0xFF).bit_length()
    number = head[4] & 0x7F >> ones
    at = 4 + max(ones, 1)
    for byte in head[5:at]:
        number = number << 6 | byte & 0x3F
    code, rate = divmod(head[2], 16)
    extra = code - 5 if code in (6, 7) else 0
    size = int.from_bytes(head[at : at + extra]) + 1
    if not extra:
        size = 192 if code == 1 else 144 << code if code < 6 else 1 << code
    at += extra
    end = at + (rate == 12) + 2 * (rate in (13, 14))
    checksum = 0
    for byte in head[: end + 1]:
        checksum ^= byte
        for _ in range(8):
            checksum = (checksum << 1 ^ 7 * (checksum >> 7)) & 0xFF
    if checksum or rate == 15:
        return 0, 0, 0
    stated = int.from_bytes(head[at:end]) * {12: 1000, 14: 10}.get(rate, 1)
    return number, size, _FLAC_RATES[rate] if rate < 12 else stated


def _opus(packet: bytes) -> float:
    frames = (1, 2, 2, packet[-1] & 63)[packet[0] & 3]
    return frames * _OPUS_FRAMES[packet[0] >> 3] / 1000


class _OggStream:
    """A stream of Opus or Vorbis. It times each packet that comes after the codec's headers."""

    def __init__(self, file: Window, is_opus: bool) -> None:
        self._file, self._is_opus = file, is_opus
        self._headers: list[bytearray] = []
        self._time: Callable[[bytes], float] | None = None
        self._is_in_a_packet = False

    def seconds_of(self, page: bytes, sizes: bytes, continues: bool) -> float:
        seconds, offset = 0.0, 0
        self._is_in_a_packet &= continues
        for size in sizes:
            if self._time is None:
                self._add_header(page[offset : offset + size])
            elif size and not self._is_in_a_packet:
                seconds += self._time(page[offset : offset + min(size, 2)])
            offset = offset + size
            self._is_in_a_packet = size == 255
        return seconds

    def _add_header(self, piece: bytes) -> None:
        headers = self._headers
        if not self._is_in_a_packet:
            headers.append(bytearray())
        if len(headers) != 2:  # The second has the tags, and perhaps a picture.
            headers[-1] += piece
            self._file.spend(len(piece))
        if len(piece) == 255:
            return
        if self._is_opus and len(headers) == 2:
            self._time = _opus
        elif len(headers) == 3:
            self._time = Vorbis(bytes(headers[0]), bytes(headers[2]), self._file.spend).seconds


def _ogg(file: Window, at: int) -> float:
    """Each stream of it, whether they follow one another or not."""
    seconds = 0.0
    flac = _FlacFrames(file)
    streams: dict[int, _OggStream | None] = {}
    for flags, number, sizes, page, is_cut_off in _ogg_pages(file, at):
        if flags & 2 and page.startswith(b"\x7fFLAC"):
            flac.require_rate(int.from_bytes(page[27:30]) >> 4)
            streams[number] = None
        elif flags & 2:
            streams[number] = _OggStream(file, page.startswith(b"OpusHead"))
        if len(streams) > MAX_TRACKS:
            raise ValueError("it has too many streams")
        if (stream := streams[number]) is None:
            flac.add(page)
        elif not is_cut_off:
            seconds += stream.seconds_of(page, sizes, bool(flags & 1))
    if not (seconds := seconds + flac.seconds()):
        raise ValueError("it has no Opus, Vorbis or FLAC")
    return seconds


def _ogg_pages(file: Window, at: int) -> Iterator[tuple[int, int, bytes, bytes, bool]]:
    """Each page's flags, stream, segment sizes and content, and whether it is cut off."""
    while at + 27 <= file.size:
        file.seek(at)
        magic, flags, number, count = struct.unpack("<4sxB8xI8xB", head := file.read(27))
        if magic != b"OggS":
            if file.size - at > 1024:
                raise ValueError("it has bytes between its pages")
            break
        file.spend(count)
        sizes = file.read(count)
        page = file.read(sum(sizes))
        at = file.tell()
        # A decoder looks for pages inside one that is damaged. The last may just be cut off.
        is_cut_off = len(page) < sum(sizes) and b"OggS" not in page
        if not (is_cut_off or _has_its_checksum(head, sizes + page)):
            raise ValueError("it has a damaged page")
        yield flags, number, sizes, page, is_cut_off


def _has_its_checksum(head: bytes, rest: bytes) -> bool:
    """Ogg's CRC is zlib's, with each byte's bits in the other order, and nothing inverted."""
    page = (head[:22] + bytes(4) + head[26:] + rest).translate(_MIRRORED)
    found = zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return found.to_bytes(4).translate(_MIRRORED) == head[22:26]


def _mp4(file: Window) -> tuple[float, float]:
    """The seconds of its audio's packets, and how many of them an encoder may have added."""
    packets = Counter[bytes]()
    track = b""
    is_sound = False
    timings: dict[bytes, tuple[float, int]] = {}
    for kind, start in _mp4_boxes(file):
        if kind == b"tkhd":
            track = start[20:24] if start[0] else start[12:16]
            is_sound = False
        elif kind == b"tfhd":
            track = start[4:8]
        elif kind == b"hdlr":
            is_sound |= start[8:12] == b"soun"
        elif kind == b"stsd" and (is_sound or start[12:16] in (b"mp4a", b"alac")):
            timings[track] = max(_mp4_packet(start), timings.get(track, (0, 0)))
        elif kind in (b"stsz", b"stz2", b"trun"):
            packets[track] += int.from_bytes(start[4:8] if kind == b"trun" else start[8:12])
        elif kind == b"elst" and _plays_twice(start):
            raise ValueError("its edits may play its audio more than once")
        if len(packets) + len(timings) > MAX_TRACKS:
            raise ValueError("it has too many tracks")
    if not (seconds := sum(packets[each] * packet for each, (packet, _) in timings.items())):
        raise ValueError("it has no audio")
    return seconds, max(packet * added for packet, added in timings.values())


def _mp4_packet(description: bytes) -> tuple[float, int]:
    """A packet's seconds by the codec's own header, and how many packets are padding."""
    codec = description[12:16] if description[4:8] == b"\0\0\0\1" else b""
    if codec == b"alac" and description.count(b"alac") == 2:
        samples, rate = struct.unpack_from(">8xI16xI", description, description.rindex(b"alac"))
        return samples / rate, 1
    found = _AAC_CONFIG.search(description) if description.count(b"esds") == 1 else None
    if codec != b"mp4a" or found is None or found[1][0] >> 3 not in _AAC_KINDS:
        raise ValueError("it is not AAC or ALAC")
    return 1024 / _AAC_RATES[int.from_bytes(found[1]) >> 7 & 15], AAC_PADDING


def _plays_twice(edits: bytes) -> bool:
    """Whether it has several edits, other than a pause before the first."""
    begins_with_a_pause = edits[16 if edits[0] else 12 :].startswith(b"\xff" * 4)
    return int.from_bytes(edits[4:8]) > 1 + begins_with_a_pause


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
            yield kind, file.read(min(max(size - 8, 0), MAX_READ) if kind == b"stsd" else 24)
            at += max(size, 8)


def _webm(file: Window) -> float:
    """Browsers write no length, so this goes by the blocks of its audio tracks."""
    seconds = 0.0
    entry = dict[int, bytes]()
    entries: list[dict[int, bytes]] = []
    timers: dict[int, Callable[[bytes], float] | None] = {}
    file.seek(0)
    while file.tell() + 2 <= file.size:
        kind, size = _ebml_number(file, with_marker=True), _ebml_number(file)
        if kind == _TRACK:
            entries.append(entry := {})
        if len(entries) + len(timers) > MAX_TRACKS:
            raise ValueError("it has too many tracks")
        if kind in (_SEGMENT, _INFO, _TRACKS, _TRACK, _CLUSTER, _GROUP):
            continue
        if (after := file.tell() + size) > file.size + 4096:
            raise ValueError("it is cut off")
        if kind in (_NUMBER, _CODEC, _HEADERS, _ENCODINGS):
            file.spend(size)
            entry[kind] = file.read(size)
        elif kind in _BLOCKS:
            while entries:
                _add_webm_track(file, entries.pop(), timers)
            if (time := timers[_ebml_number(file)]) is not None:
                seconds += _webm_block(file, after, time)
        file.seek(after)
    return seconds


def _webm_block(file: Window, end: int, time: Callable[[bytes], float]) -> float:
    """The seconds of the block whose track number has just been read."""
    block = file.read(min(max(end - file.tell(), 0), 5))
    if len(block) <= 3:
        return 0
    if block[2] & 6:
        raise ValueError("it has several packets in a block")
    return time(block[3:])


def _add_webm_track(
    file: Window, entry: dict[int, bytes], timers: dict[int, Callable[[bytes], float] | None]
) -> None:
    """Its timer is None if it is not audio."""
    number = int.from_bytes(entry[_NUMBER])
    codec = entry[_CODEC].rstrip(b"\0")
    if not codec.startswith(b"A_"):
        time = None
    elif codec not in (b"A_OPUS", b"A_VORBIS") or _ENCODINGS in entry:
        raise ValueError("it is not plain Opus or Vorbis")
    elif codec == b"A_OPUS":
        time = _opus
    else:
        time = _vorbis_in_webm(file, entry[_HEADERS]).seconds
    # Joined files number their tracks alike, and a decoder goes on with the first one's codec.
    if timers.setdefault(number, time) is not time:
        raise ValueError("it has two tracks with one number")


def _vorbis_in_webm(file: Window, headers: bytes) -> Vorbis:
    """The sizes of the first two headers come first. Each is a sum of bytes, of which 255 go on."""
    if (sizes := re.match(rb"\x02\x1e(\xff*[^\xff])", headers)) is None:
        raise ValueError("it lacks a Vorbis header")
    first = headers[sizes.end() :]
    return Vorbis(first, first[30 + sum(sizes[1]) :], file.spend)


def _ebml_number(file: Window, with_marker: bool = False) -> int:
    first = file.read(1)
    if (more := 8 - first[0].bit_length()) > 7:
        raise ValueError("it has a bad number")
    number = int.from_bytes(first + file.read(more)) if more else first[0]
    return number if with_marker else number ^ 1 << 7 * (more + 1)
