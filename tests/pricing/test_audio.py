"""The length of audio files, as encoders write them and as a buyer might edit them."""

import random
import struct

import pytest

from ce_gateway_pricing.counting.audio import audio_seconds
from tests.pricing.speech import SAMPLES, patched, recordings, wav, with_no_positions  # noqa: F401


def seconds(data):
    return audio_seconds(lambda offset, size: data[offset : offset + size], range(len(data)))


def test_each_format_has_its_length(recordings):  # noqa: F811
    found = {name: seconds(data) for name, data in recordings.items()}
    assert len(found) == 19
    assert {name: each for name, each in found.items() if not 7.25 <= each <= 7.51} == {}


def test_libvorbis_packets_tell_their_length():
    """Two seconds from `oggenc`, which has short blocks and long ones. FFmpeg's has only long."""
    data = (SAMPLES / "clicks.ogg").read_bytes()
    assert 1.9 < seconds(with_no_positions(data)) <= seconds(data) <= 2


def test_a_header_that_claims_less_is_not_believed(recordings):  # noqa: F811
    r, one = recordings, struct.pack(">I", 1)
    edited = {
        "wav size": patched(r["a.wav"], b"data", 4, struct.pack("<I", 3200)),
        "wav byte rate": patched(r["a.wav"], b"fmt ", 16, struct.pack("<I", 10**9)),
        "mp3": patched(r["a.mp3"], b"Info", 8, one),
        "flac": patched(r["a.flac"], b"fLaC", 22, one),
        "m4a": patched(patched(r["a.m4a"], b"mvhd", 20, one), b"mdhd", 20, one),
        "opus": with_no_positions(r["opus.ogg"]),
        "webm": patched(r["a.webm"], b"\x2a\xd7\xb1\x83", 4, b"\0\0\1"),
    }
    found = {name: seconds(data) for name, data in edited.items()}
    assert {name: each for name, each in found.items() if each < 7.25} == {}


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "opus.ogg", "a.flac", "piped.webm"])
def test_joined_files_count_in_full(recordings, name):  # noqa: F811
    assert 22.2 < seconds(recordings[name] * 3) < 22.7


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"text " * 1000,
        wav(0),
        wav(1)[:30],
        patched(wav(1), b"fmt ", 8, b"\x55\0"),
        b"\x1a\x45\xdf\xa3" + bytes(100),
        b"\xff\xfb\x90\0" + bytes(100_000),
    ],
    ids=["empty", "text", "no samples", "cut off", "mp3 in wav", "empty webm", "one frame"],
)
def test_what_has_no_length_is_refused(data):
    with pytest.raises(ValueError, match=r"."):
        seconds(data)


def test_a_damaged_file_has_a_length_or_is_refused(recordings):  # noqa: F811
    rng, outcomes = random.Random(1), set()
    for data in list(recordings.values()) * 15:
        data = bytearray(data[: rng.choice([100, 5000, 40_000])])
        for _ in range(rng.choice([1, 10])):
            data[rng.randrange(min(len(data), 600))] = rng.choice([0, 1, 255, rng.randrange(256)])
        try:
            outcomes.add(seconds(bytes(data)) > 0)
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
