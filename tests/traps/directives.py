"""What the comment lines at the top of a trap ask for, beyond equal outputs.

# max-nodes: N      at most N nodes remain, not counting Constant
# max-growth: K     the output is at most K times the input plus 4 KB
# feed: NAME        also run with this overridable initializer fed
# keeps: OpType N   exactly N nodes of this type remain
# compare: no       values are random: compare shapes and types only
# flags: FLAG ...   added to the command
# may-refuse: yes   exit 2 is right too

If NAME.npz lies beside a trap, it holds the inputs to compare on. An array `compared` in it picks
the output positions that count.
"""

import re
from dataclasses import dataclass, field
from itertools import takewhile

DIRECTIVE = re.compile(r"#\s*([a-z][a-z-]*):\s*(.*?)\s*")


@dataclass
class Directives:
    max_nodes: int | None = None
    max_growth: float | None = None
    feed: list[str] = field(default_factory=list)
    keeps: dict[str, int] = field(default_factory=dict)
    compare: bool = True
    options: dict[str, str | bool] = field(default_factory=dict)
    may_refuse: bool = False


def parse_directives(text):
    found = Directives()
    header = takewhile(lambda line: line.startswith("#"), text.splitlines())
    for directive in filter(None, map(DIRECTIVE.fullmatch, header)):
        match directive[1], directive[2].split():
            case "max-nodes", [count]:
                found.max_nodes = int(count)
            case "max-growth", [factor]:
                found.max_growth = float(factor)
            case "feed", [name]:
                found.feed.append(name)
            case "keeps", [op_type, count]:
                found.keeps[op_type] = int(count)
            case "compare", ["no"]:
                found.compare = False
            case "flags", [flag, *value]:
                found.options[flag[2:].replace("-", "_")] = value[0] if value else True
            case "may-refuse", ["yes"]:
                found.may_refuse = True
            case _:
                raise ValueError(f"unknown directive {directive[0]!r}")
    return found
