"""What `optimize` did, what it declined, and how it ended."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from onnxfuse.report.parity import Parity
from onnxfuse.report.program import ProgramResult
from onnxfuse.version import __version__

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class ModelStats:
    """The size of one model. Node counts include subgraphs and leave out Constant."""

    nodes: int
    inlined_nodes: int
    bytes: int
    opset: int
    ir_version: int
    ops: dict[str, int]
    weight_bytes: dict[str, int]  # by element type


@dataclass(frozen=True)
class Decline:
    """A region that has a rule's structure, and why it was left alone."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Drawing:
    """A small graph: a label for each box in topological order, and edges between indices."""

    labels: list[str]
    edges: list[tuple[int, int]]
    inputs: int  # the first boxes are values that come from outside


@dataclass(frozen=True)
class Example:
    """One region that a rule rewrote."""

    rule: str
    node: str
    before: Drawing
    after: Drawing


@dataclass(frozen=True)
class RewriteFault:
    """A rewrite that changes results."""

    rule: str
    node: str
    detail: str
    can_disable: bool = True  # whether `--disable` takes the rule's name


@dataclass
class RewriteChecks:
    """The outcome of running each distinct rewritten region against its replacement."""

    total: int = 0
    checked: int = 0  # run itself, or equal in form to one that was
    distinct: int = 0
    unchecked: list[Decline] = field(default_factory=list)
    faults: list[RewriteFault] = field(default_factory=list)


@dataclass(frozen=True)
class SearchStep:
    """One file that the search of `--precision` tried."""

    narrowed: int
    bytes: int
    error: float
    top1: float | None
    least_cosine: float | None
    budget_used: float  # with the margin that the search keeps
    passed: bool
    kept: bool
    speedup: float | None  # over the original
    timed: bool  # if not, `speedup` is estimated from the files that were
    work_kept: float | None = None  # if it was pruned
    order: float | None = None  # the share of the pairs that keep it


@dataclass(frozen=True)
class PrunedLayer:
    """The heads or channels that one weight reads."""

    name: str
    unit: str  # "heads" or "channels"
    before: int
    after: int  # 0 if the whole sublayer is gone


@dataclass(frozen=True)
class Pruning:
    """The outcome of `--prune`."""

    layers: list[PrunedLayer]  # each that could have been cut, in the model's order
    work_kept: float  # the share of the multiplications
    declined: dict[str, str]  # the others, with the reason


@dataclass(frozen=True)
class Shrink:
    """The outcome of `--precision` and `--prune`."""

    precision: str  # "none" with `--prune` alone
    max_error: float | None  # None where other limits are the whole budget
    error: float  # the largest relative L2 error of any example in the final file
    narrowed: int
    kept_wide: dict[str, str]  # weight or node, and the form that it has instead
    min_top1: float | None = None
    min_cosine: float | None = None
    top1: float | None = None  # of the worst output of the final file, where its kind shows
    least_cosine: float | None = None
    # The speed of the final file and of the exact output, over the original's, on one input.
    speedup: float | None = None
    exact_speedup: float | None = None
    timed_on: str | None = None
    steps: list[SearchStep] = field(default_factory=list)
    min_order: float | None = None
    timed_in: str | None = None  # the runtime
    pruning: Pruning | None = None

    @property
    def is_lossy(self) -> bool:
        return bool(self.narrowed or (self.pruning and self.pruning.work_kept < 1))


@dataclass(frozen=True)
class TuneChoice:
    """One decision that `--tune` took."""

    choice: str
    kept: str
    milliseconds: dict[str, float]  # median for each alternative
    timed_in: str | None = None  # the runtime


@dataclass(frozen=True)
class Gate:
    """One requirement of the caller."""

    name: str
    wanted: str
    found: str
    passed: bool


@dataclass(frozen=True)
class OnProvider:
    """What `RunsOn` tells, for one execution provider."""

    provider: str
    since: str | None
    limit: str | None
    node: str | None
    profile_was_run: bool
    checked_on: list[str] = field(default_factory=list)
    uncapturable: str | None = None  # an op that rules out CUDA graphs


@dataclass(frozen=True)
class RunsOn:
    """From which release on one runtime runs a file, by its profile, on its first provider."""

    runtime: str
    since: str | None  # None if no release that is known does
    limit: str | None  # what the releases before that lack
    node: str | None  # the first node that needs it
    profile_was_run: bool  # False if the profile rests on documents alone
    checked_on: list[str] = field(default_factory=list)  # the versions in which parity passed
    providers: list[OnProvider] = field(default_factory=list)  # empty if the runtime has none


@dataclass
class Report:
    """All that one run of `optimize` found."""

    input: str
    output: str | None
    target: str
    provider: str
    exit_code: int = 0
    verdict: str = ""
    written: bool = False
    before: ModelStats | None = None
    after: ModelStats | None = None
    fusions: dict[str, int] = field(default_factory=dict)
    simplifications: dict[str, int] = field(default_factory=dict)
    # Fusions whose function body holds the same nodes again: tidier, but no faster.
    wrappers: dict[str, int] = field(default_factory=dict)
    declines: list[Decline] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    saved_bytes: dict[str, int] = field(default_factory=dict)  # by cause
    notes: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    parity: Parity | None = None
    rewrite_checks: RewriteChecks | None = None
    shrink: Shrink | None = None
    tuning: list[TuneChoice] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    schema_version: int = SCHEMA_VERSION
    onnxfuse_version: str = __version__
    runs_on: list[RunsOn] = field(default_factory=list)
    # Rewrites of onnxfuse's own that failed a check. The result was made again without them.
    left_out: list[RewriteFault] = field(default_factory=list)
    expected: Parity | None = None  # against --expect: the result, or the input if that missed
    program: ProgramResult | None = None

    def applied(self, rule: str) -> int:
        return self.fusions.get(rule, 0) + self.simplifications.get(rule, 0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def version_note(subject: str, old: int, new: int, cause: str = "") -> str:
    """`subject` is "opset" or "IR version"."""
    change = f"The {subject} was {'raised' if new > old else 'lowered'} from {old} to {new}"
    return f"{change}, for {cause}." if cause else f"{change}."


def is_version_note(note: str) -> bool:
    return note.startswith(("The opset was ", "The IR version was "))
