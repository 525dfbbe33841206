"""The share of words that float8 changes in the transcripts of the trained Parakeet CTC model.

    python -m perf.float8_words [--utterances 200] [--dtype bfloat16]

The speech is synthetic: it needs the Debian packages `flite` and `fortunes`. Without a GPU the PyTorch path rounds as
the kernels do, and takes about ten minutes on one core.
"""

import argparse
import contextlib
import random
import re
import subprocess
import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import avkernels
from perf.timing import DEVICE, ON_GPU

_MODEL_NAME = "nvidia/parakeet-ctc-0.6b"
_TEXT_PATHS = [Path("/usr/share/games/fortunes", name) for name in ("literature", "people", "science", "wisdom")]
_VOICES = ("slt", "awb", "rms", "kal16")
_SAMPLE_RATE, _BATCH_SIZE = 16000, 50


def list_sentences(count: int) -> list[str]:
    text = " ".join(path.read_text() for path in _TEXT_PATHS)
    sentences = sorted({" ".join(match.split()) for match in re.findall(r"[A-Z][a-z ,\n]{45,85}\.", text)})
    random.Random(0).shuffle(sentences)
    return sentences[:count]


def synthesize_speech(sentence: str, voice: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["flite", "-voice", voice, "-t", sentence, "-o", file.name], check=True)
        with wave.open(file.name) as audio:
            return np.frombuffer(audio.readframes(audio.getnframes()), np.int16).astype(np.float32) / 32768


def transcribe_waveforms(model: Any, processor: Any, waveforms: Sequence[np.ndarray]) -> list[list[str]]:
    transcripts = []
    for start in range(0, len(waveforms), _BATCH_SIZE):
        inputs = processor(waveforms[start : start + _BATCH_SIZE], sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        transcripts += processor.batch_decode(
            model.generate(**inputs.to(DEVICE, model.dtype)), skip_special_tokens=True
        )
    return [transcript.split() for transcript in transcripts]


def compute_edit_distance(expected: Sequence[str], actual: Sequence[str]) -> int:
    distances = list(range(len(actual) + 1))
    for row, expected_word in enumerate(expected, 1):
        previous, distances = distances, [row]
        for column, word in enumerate(actual):
            distances.append(
                min(previous[column + 1] + 1, distances[-1] + 1, previous[column] + (word != expected_word))
            )
    return distances[-1]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--utterances", type=int, default=200)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the accelerated model")
    options = parser.parse_args(arguments)
    sentences = list_sentences(options.utterances)
    waveforms = [synthesize_speech(text, _VOICES[index % len(_VOICES)]) for index, text in enumerate(sentences)]
    waveforms.sort(key=len)
    processor = transformers.AutoProcessor.from_pretrained(_MODEL_NAME)
    model = transformers.AutoModelForCTC.from_pretrained(_MODEL_NAME, dtype=torch.float32).to(DEVICE)
    expected = transcribe_waveforms(model, processor, waveforms)
    avkernels.accelerate(model.to(getattr(torch, options.dtype)), dtype=torch.float8_e4m3fn)
    with contextlib.nullcontext() if ON_GPU else avkernels.use_backend("torch"):
        actual = transcribe_waveforms(model, processor, waveforms)
    for pair in zip(expected, actual, strict=True):
        if pair[0] != pair[1]:
            print(*map(" ".join, pair), sep=" → ")
    changes, word_count = sum(map(compute_edit_distance, expected, actual)), sum(map(len, expected))
    print(f"{len(waveforms)} utterances: {changes} of {word_count} words differ, {changes / word_count:.2%}")


if __name__ == "__main__":
    main()
