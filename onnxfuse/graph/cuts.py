"""The cheapest way to split things in two, where some groups cost to tear apart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

Group = tuple[Collection[Hashable], float]


def cheapest_side(groups: Iterable[Group], inside: Hashable, outside: Hashable) -> set[Hashable]:
    """The fewest members to put with `inside`, at the least cost. This is a minimum cut."""
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def link(start: Hashable, end: Hashable, capacity: float) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    for number, (members, cost) in enumerate(groups):
        link((number, "in"), (number, "out"), cost)
        for member in members:
            link(member, (number, "in"), math.inf)
            link((number, "out"), member, math.inf)

    # Nothing that a search has reached in vain can lead outside later.
    side: set[Hashable] = {inside}
    for start in [each for each, left in room[inside].items() if left]:
        while start not in side:
            came_from = _search(room, start, outside, side)
            if outside not in came_from:
                side.update(came_from)
                continue
            path, end = [], outside
            while end != start:
                path.append((came_from[end], end))
                end = came_from[end]
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] += flow
    return side


def _search(
    room: dict[Hashable, dict[Hashable, float]],
    start: Hashable,
    goal: Hashable,
    barred: set[Hashable],
) -> dict[Hashable, Hashable]:
    came_from, queue = {start: start}, [start]
    for here in queue:
        for there, left in room[here].items():
            if left > 0 and there not in came_from and there not in barred:
                came_from[there] = here
                queue.append(there)
        if goal in came_from:
            break
    return came_from
