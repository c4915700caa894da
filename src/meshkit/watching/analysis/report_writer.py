"""Writes a master's reports to disk, on a thread of its own. A disk may be slow, and reports must stay in order."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from meshkit.master.effects import LogEvent
from meshkit.text import printable
from meshkit.watching import reports


class ReportWriter:
    """The folder of reports, as the setting `report_dir` names it. Successes and failures go to `log`."""

    def __init__(self, report_dir: str | None, log: Callable[[LogEvent], None]) -> None:
        self._folder = reports.folder(report_dir)
        self._log = log
        self._thread = ThreadPoolExecutor(1, "meshkit-reports")

    def submit(self, file_name: str, job: str, report: reports.Report | None) -> None:
        """Has a report written, or deleted if it is None."""
        if self._folder:
            self._thread.submit(self._write, self._folder / file_name, job, report)

    def close(self) -> None:
        """Waits until all has been written."""
        self._thread.shutdown()

    def _write(self, path: Path, job: str, report: reports.Report | None) -> None:
        try:
            if report is None:
                path.unlink(missing_ok=True)
            elif reports.write(path, report):
                self._log(LogEvent("report_written", job, f"it has failed, and its report is {printable(str(path))}"))
        except OSError as error:
            self._log(LogEvent("report_failed", job, f"its report cannot be written: {printable(str(error))}"))
