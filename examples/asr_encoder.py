"""Transcribe audio with Parakeet before and after `avkernels.accelerate`.

    pip install transformers librosa
    python examples/asr_encoder.py speech.wav [more.wav ...]

Several files form one padded batch. The exit status is 1 if a transcript changes.
"""

import argparse
import sys
import time

import torch

import avkernels


def transcribe_batch(model, processor, inputs):
    """The transcripts, and the seconds that a warm call took."""
    for _ in range(2):  # the first call compiles or loads the kernels
        start = time.perf_counter()
        tokens = model.generate(**inputs).cpu()
        seconds = time.perf_counter() - start
    return processor.batch_decode(tokens, skip_special_tokens=True), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", nargs="+", help="audio files, in any format and at any rate that librosa reads")
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b", help="a model id or a directory")
    args = parser.parse_args()

    import librosa
    from transformers import AutoModelForCTC, AutoProcessor

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    processor = AutoProcessor.from_pretrained(args.model)
    rate = processor.feature_extractor.sampling_rate
    waveforms = [librosa.load(path, sr=rate)[0] for path in args.audio]
    inputs = processor(waveforms, sampling_rate=rate, return_tensors="pt").to(device, dtype)
    model = AutoModelForCTC.from_pretrained(args.model, dtype=dtype).to(device)

    before, seconds_before = transcribe_batch(model, processor, inputs)
    print(avkernels.accelerate(model))
    after, seconds_after = transcribe_batch(model, processor, inputs)

    for path, stock_text, accelerated_text in zip(args.audio, before, after, strict=True):
        print(f"{path}\n  before: {stock_text}\n  after:  {accelerated_text}")
    outcome = "the same transcripts" if before == after else "different transcripts"
    print(f"{seconds_before * 1e3:.0f} ms before and {seconds_after * 1e3:.0f} ms after on {device}, with {outcome}")
    return int(before != after)


if __name__ == "__main__":
    sys.exit(main())
