from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfuse.graph.cuts import cheapest_side

MEMBERS = st.sets(st.sampled_from(["in", "out", *range(5)]), min_size=1)


@settings(derandomize=True)
@given(st.lists(st.tuples(MEMBERS, st.integers(1, 3)), max_size=10))
def test_no_side_is_cheaper_or_as_cheap_and_smaller(groups):
    def cost(side):
        torn = sum(price for members, price in groups if members & side and members - side)
        return torn, len(side & {*range(5)})

    sides = ({"in", *(n for n in range(5) if bits[n])} for bits in product([0, 1], repeat=5))
    assert cost(cheapest_side(groups, "in", "out")) == min(map(cost, sides))
