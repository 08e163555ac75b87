"""Piper, and audio files from FFmpeg's encoders."""

import io
import struct
import subprocess
import wave
from pathlib import Path

import pytest

from tests.support.programs import TOOLS, need

HOME = TOOLS / "speech"
VOICE = HOME / "voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLES = Path(__file__).parent / "samples"


def python():
    return need("python", HOME / "bin", only_there=True)


def wav(seconds, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        out.writeframes(bytes(2 * round(seconds * rate)))
    return file.getvalue()


def patched(data, mark, offset, new):
    at = data.index(mark) + offset
    return data[:at] + new + data[at + len(new) :]


def with_no_positions(ogg):
    pages = (
        b"OggS" + page[:2] + struct.pack("<q", 1) + page[10:] for page in ogg.split(b"OggS")[1:]
    )
    return b"".join(map(with_its_checksum, pages))


def with_its_checksum(page):
    checksum = 0
    for byte in page[:22] + bytes(4) + page[26:]:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ 0x104C11DB7 * (checksum >> 31)
    return page[:22] + struct.pack("<I", checksum) + page[26:]


def in_bad_pages(ogg):
    """Each page of audio is the body of one with a wrong checksum, which a decoder steps into."""
    first, second, *pages = (b"OggS" + page for page in ogg.split(b"OggS")[1:])
    sizes = (b"\xff" * (len(page) // 255) + bytes([len(page) % 255]) for page in pages)
    wrapped = zip(pages, sizes, strict=True)
    return first + second + b"".join(p[:26] + bytes([len(s)]) + s + p for p, s in wrapped)


def falsified(files):
    """Recordings whose headers say that they are shorter than a decoder finds them."""
    one, flac, aac = struct.pack(">I", 1), files["piped.flac"], files["phone.m4a"]

    def untimed(mp4):
        return patched(patched(mp4, b"mvhd", 20, one), b"mdhd", 20, one)

    return {
        "vorbis.ogg": with_no_positions(files["a.ogg"]),
        "flac.ogg": with_no_positions(patched(files["flac.ogg"], b"fLaC", 22, one)),
        "vorbis.webm": patched(files["vorbis.webm"], b"\x2a\xd7\xb1\x83", 4, b"\0\0\1"),
        "rate.flac": patched(flac, b"fLaC", 18, (192_000 >> 4).to_bytes(2)),
        "rate.m4a": patched(untimed(aac), b"mp4a", 28, (64_000).to_bytes(2)),
        "hidden.ogg": in_bad_pages(with_no_positions(files["opus.ogg"])),
        "lossless.m4a": untimed(files["lossless.m4a"]),
    }


@pytest.fixture
def recordings(tmp_path_factory):
    """Files of 7.5 s each, by name. They are written once for each worker."""
    program, folder = python(), tmp_path_factory.getbasetemp() / "recordings"
    if not folder.exists():
        folder.mkdir()
        subprocess.run([program, SAMPLES / "record.py", folder, "7.5"], check=True)
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
