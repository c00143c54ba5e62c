"""Print the 30 greedy tokens that a folder generates in its own Python client.

    python scripts/clients/generate.py optimum FOLDER...
    python scripts/clients/generate.py genai FOLDER...

It runs in the client's environment, and exits with 1 if two folders give different tokens.
For a speech model, the variable SPEECH names a WAV file: mono, 16 bits, 16 kHz.
"""

import json
import os
import sys
import wave
from pathlib import Path

import numpy as np

TOKENS = 30
PROMPT = "translate English to German: The ferry leaves at dawn, but only if the wind has dropped."


def with_optimum(folder: Path) -> list[int]:
    import torch
    from optimum import onnxruntime as ort
    from tokenizers import Tokenizer
    from transformers import AutoFeatureExtractor

    settings = json.loads((folder / "config.json").read_text("utf-8"))
    if "num_mel_bins" in settings:
        kind = ort.ORTModelForSpeechSeq2Seq
        with wave.open(os.environ["SPEECH"]) as speech:
            samples = np.frombuffer(speech.readframes(speech.getnframes()), np.int16) / 2**15
        extract = AutoFeatureExtractor.from_pretrained(folder)
        feed = dict(extract(samples, sampling_rate=16000, return_tensors="pt"))
    else:
        has_encoder = settings.get("is_encoder_decoder")
        kind = ort.ORTModelForSeq2SeqLM if has_encoder else ort.ORTModelForCausalLM
        ids = torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids])
        feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    model = kind.from_pretrained(folder)
    found = model.generate(**feed, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return list(found[0, -TOKENS:].tolist())


def with_genai(folder: Path) -> list[int]:
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    ids = genai.Tokenizer(model).encode(PROMPT)
    settings, length = genai.GeneratorParams(model), len(ids) + TOKENS
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return list(generator.get_sequence(0)[len(ids) :].tolist())


def main(client: str, *folders: str) -> None:
    generate = {"optimum": with_optimum, "genai": with_genai}[client]
    results = [generate(Path(folder)) for folder in folders]
    for folder, tokens in zip(folders, results, strict=True):
        print(folder, len(tokens), tokens)
    sys.exit(any(tokens != results[0] for tokens in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
