"""The status page's chart of each rank's lateness: a row for a rank, and a cell for every five seconds."""

from __future__ import annotations

from typing import NamedTuple

from meshkit.master.job import RunningJob

CELL_SECONDS = 5.0
CELLS = 60
_MOST_ROWS = 16
# A cell has its full colour from this lateness on.
_FULL = 0.3


class Cell(NamedTuple):
    """One rank's lateness in five seconds."""

    # Counted from the oldest.
    column: int
    lateness: float
    opacity: float


class LatenessChart(NamedTuple):
    """The rows of one job's chart."""

    # By rank, its cells that have been measured.
    rows: dict[int, list[Cell]]
    # The number of ranks without a row. A large job shows those that have been latest.
    left_out: int


def lateness_of(job: RunningJob, now: float) -> LatenessChart | None:
    """Returns a job's chart, or None if nothing has been measured.

    Cells keep their bounds from one call to the next.
    """
    end = now - now % CELL_SECONDS
    bounds = [end - CELL_SECONDS * (CELLS - column) for column in range(CELLS + 1)]
    rows = {
        rank: [Cell(column, late, min(late / _FULL, 1)) for column, late in enumerate(parts) if late is not None]
        for rank, parts in job.account.lateness(job.members, bounds).items()
    }
    if not any(rows.values()):
        return None
    # Squares, so that a short and large delay counts for more than noise does.
    latest = sorted(rows, key=lambda rank: -sum(cell.lateness**2 for cell in rows[rank]))[:_MOST_ROWS]
    return LatenessChart({rank: rows[rank] for rank in sorted(latest)}, len(rows) - len(latest))
