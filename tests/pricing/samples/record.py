"""Usage: record.py FOLDER SECONDS. Writes a noisy tone in each format that buyers send."""

import sys
from pathlib import Path

import av
import numpy as np

FRAGMENTS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}
#: The container, the codec, the sample rate, and the container's options.
FORMATS = {
    "a.wav": ("wav", "pcm_s16le", 16000, {}),
    "float.wav": ("wav", "pcm_f32le", 48000, {}),
    "phone.wav": ("wav", "pcm_mulaw", 8000, {}),
    "piped.wav": ("wav", "pcm_s24le", 44100, {}),
    "a.mp3": ("mp3", "libmp3lame", 44100, {}),
    "low.mp3": ("mp3", "libmp3lame", 16000, {}),
    "piped.mp3": ("mp3", "libmp3lame", 24000, {"id3v2_version": "0"}),
    "a.m4a": ("ipod", "aac", 44100, {}),
    "phone.m4a": ("ipod", "aac", 16000, {}),
    "lossless.m4a": ("ipod", "alac", 44100, {}),
    "piped.m4a": ("mp4", "aac", 48000, FRAGMENTS),
    "a.flac": ("flac", "flac", 44100, {}),
    "piped.flac": ("flac", "flac", 11025, {}),
    "a.ogg": ("ogg", "vorbis", 44100, {}),
    "opus.ogg": ("ogg", "libopus", 48000, {}),
    "flac.ogg": ("ogg", "flac", 16000, {}),
    "a.webm": ("webm", "libopus", 48000, {}),
    "vorbis.webm": ("webm", "vorbis", 44100, {}),
    "piped.webm": ("webm", "libopus", 48000, {"live": "1"}),
}


class Pipe:
    """It cannot seek, so the file's header gets no length, as in a browser's recording."""

    def __init__(self, file):
        self.write = file.write


def record(path, seconds, container, codec, rate, options):
    time = np.arange(round(seconds * rate)) / rate
    sound = 0.4 * np.sin(2 * np.pi * 440 * time) + np.random.default_rng(1).normal(
        0, 0.1, len(time)
    )
    frame = av.AudioFrame.from_ndarray(np.float32([sound, sound]), "fltp", "stereo")
    frame.sample_rate, frame.pts = rate, 0
    with path.open("wb") as file:
        target = Pipe(file) if path.stem == "piped" else file
        with av.open(target, "w", container, options=options) as out:
            stream = out.add_stream(codec, rate, options={"strict": "experimental"})
            out.mux([*stream.encode(frame), *stream.encode(None)])


for name, settings in FORMATS.items():
    record(Path(sys.argv[1]) / name, float(sys.argv[2]), *settings)
