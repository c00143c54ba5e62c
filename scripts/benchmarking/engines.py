"""Other runtimes, and greedy generating, behind the `run` of an onnxruntime session."""

from pathlib import Path
from typing import Any

import numpy as np
from measures import open_session
from tokenizers import Tokenizer

from benchmarking.timing import Feed

NEW_TOKENS = 24


class OpenVino:
    """One thread, and its own defaults: so it computes floats in bfloat16 where the CPU can."""

    def __init__(self, path: Path) -> None:
        import openvino

        self._model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1})

    def run(self, _outputs: None, feed: Feed) -> list[np.ndarray]:
        return [each.copy() for each in self._model(feed).to_tuple()]


class Decoder:
    """`run` generates from one prompt, and `scores` gives the logits of the prompt itself."""

    def __init__(self, path: Path) -> None:
        self._session = open_session(path)
        caches = (port for port in self._session.get_inputs() if len(port.shape) == 4)
        self._empty = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in caches}

    def _step(self, ids: np.ndarray, seen: int, cache: Feed) -> list[np.ndarray]:
        feed = {"input_ids": ids, "position_ids": seen + np.arange(ids.shape[1])[None]}
        feed["attention_mask"] = np.ones((1, seen + ids.shape[1]), np.int64)
        return self._session.run(None, feed | cache)

    def scores(self, feed: Feed) -> np.ndarray:
        return self._step(feed["input_ids"], 0, self._empty)[0]

    def run(self, _outputs: None, feed: Feed) -> None:
        ids, seen, cache = feed["input_ids"], 0, self._empty
        for _ in range(NEW_TOKENS):
            logits, *present = self._step(ids, seen, cache)
            seen, cache = seen + ids.shape[1], dict(zip(cache, present, strict=True))
            ids = logits[:, -1:].argmax(axis=-1)


class CTranslate2:
    def __init__(self, folder: Path) -> None:
        import ctranslate2

        self._model = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=1)
        self._words: Any = Tokenizer.from_file(str(folder.parent / "tokenizer.json")).compile()

    def scores(self, feed: Feed) -> np.ndarray:
        return np.array(self._model.forward_batch(feed["input_ids"].tolist()))

    def run(self, _outputs: None, feed: Feed) -> None:
        prompt = [self._words.id_to_token(each) for each in feed["input_ids"][0].tolist()]
        lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
        self._model.generate_batch([prompt], include_prompt_in_result=False, **lengths)
