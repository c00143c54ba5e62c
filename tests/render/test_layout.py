from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfuse.render.layout import lay_out
from onnxfuse.report.optimization import Drawing


@st.composite
def graphs(draw):
    widths = draw(st.lists(st.integers(20, 200), max_size=12))
    pairs = list(combinations(range(len(widths)), 2))
    return widths, draw(st.lists(st.sampled_from(pairs), max_size=24)) if pairs else []


@given(graphs())
@settings(max_examples=60, deadline=None, derandomize=True)
def test_edges_run_down_and_nothing_overlaps(graph):
    widths, edges = graph
    layout = lay_out(Drawing(["op"] * len(widths), edges, 0), widths)

    assert len(layout.routes) == len(set(edges))
    assert all(layout.boxes[a].layer < layout.boxes[b].layer for a, b in edges)
    slots = {*layout.boxes, *(slot for route in layout.routes for slot in route)}
    for a, b in combinations(slots, 2):
        assert a.layer != b.layer or abs(a.x - b.x) > (a.width + b.width) / 2
    assert all(s.width / 2 - 1e-6 <= s.x <= layout.width - s.width / 2 + 1e-6 for s in slots)
