"""Only the model chooses between spans and metrics. The import contracts cannot see what is reached through it."""

import ast
from pathlib import Path

from otel_llm_inference import cli, report

RAW_METRICS = {"totals", "latencies", "histograms"}


def test_no_analysis_output_or_command_reads_a_metrics_points():
    folders = *(Path(report.__file__).with_name(name) for name in ("analysis", "output")), Path(cli.__file__).parent
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert {"cache.py", "charts.py", "compare.py"} <= {file.name for file in files}
    found = [
        f"{file}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in RAW_METRICS
    ]
    assert found == []
