"""The one question that `locate` and `reduce` ask: does this slice still fail the same way?"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lockstep.console import plural
from lockstep.engine.comparison import Comparison
from lockstep.engine.session import Session
from lockstep.model import slicing
from lockstep.model.graph import Graph
from lockstep.model.slicing import Slice
from lockstep.outcome import Signature, Stage
from lockstep.record.call import Call

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Probe:
    """A slice that failed."""

    piece: Slice
    comparison: Comparison
    signature: Signature


class Prober:
    def __init__(self, session: Session, signature: Signature, progress: Progress) -> None:
        self.session, self.signature, self._progress = session, signature, progress
        self.count = 0
        self._graphs: dict[str, Graph] = {}

    @property
    def programs(self) -> int:
        """How many different programs have been compiled, or taken from the cache."""
        return len(self._graphs)

    def failing(self, piece: Slice, exactly: Signature | None = None) -> Probe | None:
        """Runs a slice, judged by the referee so that rounding within it is never a failure.

        Without `exactly`, any mismatch or crash counts as the call's own. A NaN in one op can be a
        wrong index by the end of the call, and damaged memory can crash in many places.
        """
        piece, session = slicing.reuse(piece, self._graphs), self.session
        call = Call(piece.graph, piece.args, piece.state, piece.state)
        comparison = replace(
            session.run(call, [session.reference, self.signature.backend]), rules=()
        )
        usable = session.reference not in comparison.failures
        found = comparison.signature(self.signature.backend) if usable else None
        self.count += 1
        result = found.stage if found else "no failure"
        self._progress(f"probe {self.count}: {plural(len(piece.steps), 'op')}: {result}")
        if not found or found.stage is not self.signature.stage:
            return None
        is_refusal = found.stage in (Stage.IMPORT, Stage.COMPILE)
        same = found == (exactly or self.signature) or not (exactly or is_refusal)
        return Probe(piece, comparison, found) if same else None
