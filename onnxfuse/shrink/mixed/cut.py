"""Settles the nodes that may have either type, so that the fewest values need a Cast.

A value needs one Cast if its producer and readers do not all have one type. The least number of
such values is a minimum cut between the narrow nodes and the wide ones.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable

NARROW, WIDE = "narrow", "wide"

_Capacities = dict[Hashable, dict[Hashable, float]]


def wide_side(nets: Iterable[Collection[Hashable]]) -> set[Hashable]:
    """The members that must be wide for the cut to be least. In a tie, a member is narrow.

    Each net lists the members that touch one value; NARROW and WIDE stand for the settled ones.
    """
    capacities: _Capacities = defaultdict(lambda: defaultdict(float))
    for index, members in enumerate(nets):
        if len(members) > 1 and not (NARROW in members and WIDE in members):
            entry, way_out = (index, "in"), (index, "out")
            capacities[entry][way_out] = 1
            for member in members:
                capacities[member][entry] = capacities[way_out][member] = math.inf
    while NARROW in (parents := _reach(capacities)):
        head: Hashable = NARROW
        while head != WIDE:
            tail = parents[head]
            capacities[tail][head] -= 1
            capacities[head][tail] += 1
            head = tail
    return set(parents)


def _reach(capacities: _Capacities) -> dict[Hashable, Hashable]:
    """All that flow from WIDE still reaches, each with where it came from."""
    parents: dict[Hashable, Hashable] = {WIDE: WIDE}
    pending: deque[Hashable] = deque([WIDE])
    while pending and NARROW not in parents:
        tail = pending.popleft()
        for head, capacity in capacities[tail].items():
            if capacity > 0 and head not in parents:
                parents[head] = tail
                pending.append(head)
    return parents
