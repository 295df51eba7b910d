"""A timeline as a Perfetto trace, and as one self-contained HTML page."""

import json
from pathlib import Path

from mpk.bench.timeline import Timeline

PAGE = Path(__file__).with_name("timeline.html")


def perfetto(timeline: Timeline) -> str:
    """Chrome's trace format: a thread for each worker, and for each task its wait and then its work."""
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": worker, "args": {"name": f"worker {worker}"}}
        for worker in range(timeline.layout.workers)
    ]
    for run, span in timeline.spans.items():
        for index, (worker, start, inputs, end) in enumerate(
            zip(span.workers.tolist(), span.start.tolist(), span.inputs.tolist(), span.end.tolist(), strict=True)
        ):
            common = {"ph": "X", "pid": 0, "tid": worker, "args": {"trip": run.layer, "task": index}}
            events.append({**common, "name": "wait", "ts": start, "dur": round(inputs - start, 3)})
            events.append({**common, "name": run.grid.label, "ts": inputs, "dur": round(end - inputs, 3)})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def page(timeline: Timeline, title: str, table: list[list[str]]) -> str:
    runs = [
        {"name": run.grid.label, "trip": run.layer}
        | {field: getattr(span, field).tolist() for field in ("workers", "start", "inputs", "end")}
        for run, span in timeline.spans.items()
    ]
    data = {"title": title, "table": table, "workers": timeline.layout.workers, "length": timeline.length, "runs": runs}
    # With no "<" in it, a name cannot end the script element. The page shows names only as text.
    return PAGE.read_text(encoding="utf-8").replace("$DATA", json.dumps(data).replace("<", "\\u003c"))
