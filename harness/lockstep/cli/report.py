"""Turn a results file into an HTML page, a Markdown summary or JUnit XML."""

import argparse
import functools
from pathlib import Path

from lockstep.cli.arguments import print_json
from lockstep.record import results as stored
from lockstep.record.folders import replace_text
from lockstep.report import markdown, outputs, page
from lockstep.report.changes import changes
from lockstep.settings import Settings

OPTIONS = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, help="A file that --results wrote.")
    add(
        "-o",
        "--output",
        type=Path,
        help="The page to write. A name that ends in .md gets Markdown.",
    )
    add("--baseline", type=Path, help="An older results file, to show what changed.")
    add("--markdown", type=Path, help="Write the Markdown summary to this file.")
    add("--junit_xml", type=Path, help="Write JUnit XML to this file.")
    parser.epilog = "With no file to write, it prints the Markdown summary."


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    results = stored.read(arguments.results)
    output, baseline = arguments.output, arguments.baseline
    changed = changes(results, stored.read(baseline), str(baseline)) if baseline else None
    to_html = functools.partial(page.to_html, source=arguments.results)
    writers = [
        (output, markdown.summary if output and output.suffix == ".md" else to_html),
        (arguments.markdown, markdown.summary),
        (arguments.junit_xml, lambda results, _: outputs.to_junit_xml(results)),
    ]
    written = {path: writer for path, writer in writers if path}
    for path, writer in written.items():
        replace_text(path, writer(results, changed))
    if arguments.json:
        lists = changed.to_json() if changed else {}
        print_json(totals=results.totals(), **lists)
    elif written:
        print(f"Wrote {', '.join(map(str, written))}")
    else:
        print(markdown.summary(results, changed), end="")
    return 0
