"""Speech to text: `python transcribe_whisper.py WHISPER_PREFIX MODEL.bin SPEECH.wav`.

This binds whisper.cpp, of which pyllama knows nothing, with the checks of rules/whisper.rules. A
project would run `pyllama bindgen --checked` once, and `import whisper`. So that this example
leaves nothing behind, it generates the module in memory. The pure installation is enough.
"""

import os
import sys
import types
import wave
from pathlib import Path

import numpy as np

from pyllama import bindgen

RULES = Path(__file__).parent / "rules/whisper.rules"


def bind(prefix):
    library = bindgen.Library(headers=[Path(prefix, "include/whisper.h")], libraries=["whisper"])
    module = types.ModuleType("whisper")
    exec(bindgen.generate(library, "ctypes", checked=True, rules=RULES).text, vars(module))
    return module


def read_samples(path, rate):
    """A 16-bit WAV file as one channel of float32, at this many samples a second."""
    with wave.open(os.fspath(path)) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} does not have 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        mono = frames.reshape(-1, file.getnchannels()).mean(axis=1) / 2**15
        step = file.getframerate() / rate
    # Linear interpolation is a crude way to resample, but it is good enough for speech.
    return np.interp(np.arange(0, len(mono), step), np.arange(len(mono)), mono).astype(np.float32)


def main(prefix, model, speech):
    whisper = bind(prefix)
    samples = read_samples(speech, whisper.WHISPER_SAMPLE_RATE)
    # The checked module keeps the callback alive, which plain ctypes would leave to us.
    whisper.whisper_log_set(whisper.ggml_log_callback(lambda level, text, user_data: None), None)

    defaults = whisper.whisper_context_default_params()
    ctx = whisper.whisper_init_from_file_with_params(os.fsencode(model), defaults)
    if not ctx:
        sys.exit(f"cannot load {model}")
    params = whisper.whisper_full_default_params(whisper.WHISPER_SAMPLING_GREEDY)
    # The encoder takes 30 seconds of sound, in 50 steps a second. It is faster with less padding.
    steps = 50 * len(samples) // whisper.WHISPER_SAMPLE_RATE
    params.audio_ctx = min(steps + 150, whisper.whisper_n_audio_ctx(ctx))
    if whisper.whisper_full(ctx, params, samples, len(samples)) != 0:
        sys.exit("transcribing failed")
    for segment in range(whisper.whisper_full_n_segments(ctx)):
        start = whisper.whisper_full_get_segment_t0(ctx, segment) / 100
        text = whisper.whisper_full_get_segment_text(ctx, segment).decode(errors="replace")
        print(f"{start:6.2f} s {text}")
    whisper.whisper_free(ctx)


if __name__ == "__main__":
    main(*sys.argv[1:])
