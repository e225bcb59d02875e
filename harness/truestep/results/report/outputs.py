"""Writing one run's results, as a file for programs and as a page."""

from __future__ import annotations

from pathlib import Path

from truestep.results.storage.files import write_whole
from truestep.results.storage.records import RunRecord
from truestep.results.storage.results import write_results


def write_outputs(results: RunRecord, json: Path | None, page: Path | None) -> None:
    if json:
        write_results(json, results)
    if page:
        from truestep.results.report import html  # Jinja2 is slow to import
        from truestep.results.report.digest import Digest

        write_whole(page, html.render(Digest.of_run(results)))
