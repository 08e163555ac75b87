"""Piper, and audio files from FFmpeg's encoders."""

import io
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


@pytest.fixture
def recordings(tmp_path_factory):
    """Files of 7.5 s each, by name. They are written once for each worker."""
    program, folder = python(), tmp_path_factory.getbasetemp() / "recordings"
    if not folder.exists():
        folder.mkdir()
        subprocess.run([program, SAMPLES / "record.py", folder, "7.5"], check=True)
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
