"""Prompts and decode steps."""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from markdown_table import table_head, table_row, write_section
from measures import open_session

from benchmarking.process import machine
from benchmarking.timing import ORIGINAL, Feed, interleave

ROUNDS, SECONDS, ENCODER_LENGTH = 15, 4, 1500
WHISPER, KEPT = "whisper/onnx/decoder_model_merged.onnx", "--outputs logits,present.*"
# Each model with its flags, and the new and the cached tokens to time it on.
JOBS = [
    ("smollm2/model.onnx", "--last-token", [(200, 0), (1, 200), (1, 512), (1, 2000)]),
    ("smollm2-int4/model.onnx", "--last-token", [(200, 0), (1, 512)]),
    (WHISPER, KEPT, [(1, 20), (1, 200)]),
    (WHISPER, f"{KEPT} --precision auto", [(1, 20), (1, 200)]),
]


def feed_for(session: ort.InferenceSession, new: int, cached: int) -> Feed:
    random = np.random.default_rng(0)
    feed: Feed = {}
    known = {
        "input_ids": random.integers(5000, size=(1, new)),
        "attention_mask": np.ones((1, cached + new), np.int64),
        "position_ids": np.arange(cached, cached + new)[None],
        "use_cache_branch": np.array([cached > 0]),
    }
    for port in session.get_inputs():
        if port.name in known:
            feed[port.name] = known[port.name]
        else:
            length = ENCODER_LENGTH if "encoder" in port.name else cached
            width = port.shape[-1] if isinstance(port.shape[-1], int) else 64
            feed[port.name] = random.standard_normal(
                (1, *port.shape[1:-2], length, width), np.float32
            )
    return feed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("deployed", type=Path, help="what scripts/deployed_corpus.py wrote")
    parser.add_argument("work", type=Path)


def run(args: argparse.Namespace) -> int:
    deployed, work = args.deployed, args.work
    headers = ["Model", "Flags", "New tokens", "Cached", "Original, ms", "Speed"]
    lines = [table_head(headers, text_columns=2)]
    for number, (name, flags, lengths) in enumerate(JOBS):
        result = work / f"decoder-{number}.onnx"
        command = [sys.executable, "-m", "onnxfuse", "optimize", deployed / name, result, "--quiet"]
        subprocess.run([*map(str, command), *flags.split()], check=True)
        sessions = {ORIGINAL: open_session(deployed / name), "ours": open_session(result)}
        for new, cached in lengths:
            feed = feed_for(sessions[ORIGINAL], new, cached)
            interleave(sessions, feed, 0, 1)  # a warm-up
            times = interleave(sessions, feed, SECONDS, ROUNDS)
            speed = statistics.median(np.divide(times[ORIGINAL], times["ours"]))
            figures = [
                new,
                cached,
                f"{statistics.median(times[ORIGINAL]):.1f}",
                f"{speed:.2f}",
            ]
            lines.append(table_row([name.partition("/")[0], f"`{flags}`", *map(str, figures)]))
            print(lines[-1], flush=True)
    setting = (
        f"Measured on {machine()}, with onnxruntime {ort.__version__}: one thread, in turns, the "
        f"median of {ROUNDS} rounds or more."
    )
    page = Path(__file__).parents[2] / "docs" / "benchmarks.md"
    write_section(page, "decoders", "\n".join([setting, "", *lines]))
    return 0
