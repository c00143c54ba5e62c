import numpy as np
import pytest

import onnxfuse
from tests.support import runtime
from tests.support.blocks import cases
from tests.support.check import check, op_counts
from tests.support.graphs import Graph

RULE, CONVOLVED = "stft-conv", {"STFT": 0, "Conv": 1}
SIZES = [{"B": 2, "S": 41}, {"B": 1, "S": 16}, {"B": 0, "S": 20}]


def signal(g, *last):
    return g.input("B", "S", *last)


@cases(
    windowed=lambda g: g.STFT(signal(g, 1), 4, g.weight(16), 16),
    without_a_last_axis=lambda g: g.STFT(signal(g), 3, g.weight(16)),
    without_a_window=lambda g: g.STFT(signal(g, 1), 20, None, 8),
    two_sided=lambda g: g.STFT(signal(g, 1), 4, g.weight(8), onesided=0),
    odd=lambda g: g.STFT(signal(g, 1), 2, g.weight(5)),
    computed_window=lambda g: g.STFT(signal(g, 1), 4, g.HannWindow(16), 16),
)
def test_a_transform_becomes_a_convolution(case):
    g = Graph()
    check(g, case(g), RULE, CONVOLVED, sizes=SIZES)


@pytest.mark.parametrize("length", [400, 512, 1200])
def test_long_frames_match_numpy_and_store_no_basis(length):
    g, window = Graph(), np.hanning(length)
    model = g.model(g.STFT(signal(g, 1), 160, window), sizes=(sizes := [{"B": 2, "S": 1600}]))
    result, report = onnxfuse.optimize(model, inputs=g.feeds(sizes))
    assert op_counts(result)["Conv"] == 1 and not report.left_out
    assert result.ByteSize() < 5 * model.ByteSize()
    (x,), (y,) = g.feeds(sizes)[0].values(), runtime.run(result, g.feeds(sizes))[0].values()
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, ::160]
    wanted = np.fft.rfft(frames * window)
    assert np.abs(y[..., 0] + 1j * y[..., 1] - wanted).max() < 2e-6 * np.abs(wanted).max()


def test_a_missing_sample_spoils_the_same_frames():
    g = Graph()
    x = g.input("B", "S", 1, fill=lambda rng, shape: np.where(rng.random(shape) < 0.04, np.nan, 1))
    check(g, g.STFT(x, 4, np.hanning(8)), RULE, CONVOLVED, sizes=SIZES)


@cases(
    complex=(lambda g: g.STFT(signal(g, 2), 4, g.weight(8), onesided=0), "complex"),
    fed_window=(lambda g: g.STFT(signal(g, 1), 4, g.input(8)), "window is not constant"),
    long=(lambda g: g.STFT(g.input(1, 4096, 1), 64, g.weight(2048)), "FFT is faster"),
    one_frame=(lambda g: g.STFT(g.input(1, 512, 1), 128, g.weight(512)), "FFT is faster"),
)
def test_it_says_why_it_declines(case):
    g = Graph()
    check(g, case[0](g), RULE, declined=case[1], sizes=SIZES[:1])


@pytest.mark.parametrize("options", [{"target": "onnx"}, {"provider": "cuda"}])
def test_it_is_for_the_cpu_kernels_of_onnxruntime(options):
    g = Graph()
    check(g, g.STFT(signal(g, 1), 4, g.weight(16)), RULE, sizes=SIZES, **options)


@pytest.mark.parametrize(
    ("read", "transforms"),
    [
        (lambda g, real, other: g.Atan(g.Div(other, real)), 1),
        (lambda g, real, other: g.Mul(g.Sign(other), real), 1),
        (lambda g, real, other: g.Atan(g.Add(g.Mul(real, real), g.Mul(other, other))), 0),
    ],
)
def test_a_transform_whose_phase_is_read_stays(read, transforms):
    g = Graph()
    spectrum = g.STFT(signal(g, 1), 4, g.weight(16), 16)
    model = g.model(read(g, *(g.Gather(spectrum, n, axis=3) for n in (0, 1))), sizes=SIZES[:2])
    assert op_counts(onnxfuse.optimize(model, inputs=g.feeds(SIZES[:2]))[0])["STFT"] == transforms
