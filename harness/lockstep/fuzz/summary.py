"""What a campaign shows: its JSON, its table, and the results that the report page lists."""

from collections import Counter
from typing import Any

from lockstep import console
from lockstep.console import plural
from lockstep.fuzz.campaign import Campaign
from lockstep.fuzz.findings import KINDS, RESULTS, UNDECIDED, UNSUPPORTED, Finding
from lockstep.record.folders import write_or_warn
from lockstep.record.results import Cell, Results, Status
from lockstep.report import page

RESULTS_FILE, PAGE_FILE = "results.json", "report.html"

_REFUSALS_SHOWN, _UNDECIDED_SHOWN = 10, 5


def to_json(campaign: Campaign) -> dict[str, Any]:
    return {
        "out": str(campaign.folder),
        "seed": campaign.seed,
        "seconds": round(campaign.seconds, 1),
        "programs": campaign.programs,
        "backends": {
            name: {
                "version": stream.version,
                "programs": stream.done,
                **{result: stream.counts[result] for result in (*RESULTS, "ops")},
                "seconds": {step: round(seconds, 1) for step, seconds in stream.seconds.items()},
            }
            for name, stream in campaign.streams.items()
        },
        "findings": [_facts(campaign, finding) for finding in campaign.listed()],
        "losses": campaign.losses,
        "undecided": campaign.undecided,
    }


def _facts(campaign: Campaign, finding: Finding) -> dict[str, Any]:
    location = finding.cell.get("location", {})
    own = (
        "name",
        "key",
        "backend",
        "stage",
        "kind",
        "ops",
        "error",
        "options",
        "seen",
        "other_ops",
        "known_as",
    )
    return {
        **{name: getattr(finding, name) for name in own},
        "bundle": finding.bundle and str(campaign.folder / finding.bundle),
        "program": finding.index,
        "new": campaign.is_new(finding),
        **{name: location.get(name, "") for name in ("owner", "whose_bug")},
    }


def headline(campaign: Campaign) -> str:
    new = [finding for finding in campaign.findings.values() if campaign.is_new(finding)]
    kinds = [f"{n} {kind}" for kind in KINDS if (n := sum(f.kind == kind for f in new))]
    text = plural(len(new), "new finding") + f" ({', '.join(kinds)})" * bool(new)
    known = len(campaign.findings) - len(new)
    text += f"{f' and {known} known' * bool(known)} in {plural(campaign.programs, 'program')}"
    undecided = campaign.count(UNDECIDED)
    return text + f", of which {undecided} could not be judged" * bool(undecided)


def backend_table(campaign: Campaign) -> list[list[str]]:
    """Several programs may show one finding, and a refused program may show one too."""
    found = Counter((f.backend, campaign.is_new(f)) for f in campaign.findings.values())
    rows = [["backend", "programs", *RESULTS, "new findings", "known findings"]]
    for name, stream in campaign.streams.items():
        counts = stream.done, *(stream.counts[result] for result in RESULTS)
        rows.append([name, *map(str, (*counts, found[name, True], found[name, False]))])
    return rows


def ops_text(finding: Finding) -> str:
    return ", ".join(finding.ops[:6]) + ", ..." * (len(finding.ops) > 6) or "the whole program"


def lines(campaign: Campaign) -> list[str]:
    new = [finding for finding in campaign.listed() if campaign.is_new(finding)]
    refusals = [finding for finding in new if finding.kind == UNSUPPORTED]
    rows = [
        [
            finding.kind,
            ", ".join(finding.seen),
            ops_text(finding),
            str(sum(finding.seen.values())),
            str(campaign.folder / finding.bundle) if finding.bundle else "no room for it",
        ]
        for finding in new[: len(new) - len(refusals[_REFUSALS_SHOWN:])]
    ]
    text = [
        *console.table([["new finding", "backend", "ops", "seen", "bundle"], *rows]),
        "",
    ] * bool(rows)
    if more := len(refusals[_REFUSALS_SHOWN:]):
        text.insert(-1, f"and {more} more that are unsupported")
    text += [*console.table(backend_table(campaign)), ""]
    undecided = [
        f"Undecided: program {entry['program']} of {entry['backend']}: {entry['reason']}"
        for entry in campaign.undecided[:_UNDECIDED_SHOWN]
    ]
    text += [*undecided, ""] * bool(undecided)
    if campaign.losses:
        text += [f"Warning: a job died or met a bug in Lockstep. {campaign.losses[0]}".rstrip(), ""]
    if not all(finding.bundle for finding in campaign.findings.values()):
        text += ["Warning: some findings have no bundle. Raise --megabytes, and go on.", ""]
    return [*text, f"{headline(campaign)}. The page is {campaign.folder / PAGE_FILE}"]


def write_page(campaign: Campaign, command: str, complete: bool) -> None:
    """A finding is a failed cell if it is new, and an expected failure if it is known."""
    results = Results(command, complete=complete)
    results.backends = {name: stream.version for name, stream in campaign.streams.items()}
    table, kinds = backend_table(campaign), [*KINDS, UNDECIDED]
    results.campaign = {"headline": headline(campaign), "table": table, "kinds": kinds}
    for finding in campaign.listed():
        is_new, cell = campaign.is_new(finding), {"stage": finding.stage, **finding.cell}
        about = [f"Seen in {plural(n, 'program')} on {name}." for name, n in finding.seen.items()]
        about += [f"It needs the options {finding.options}."] * bool(finding.options)
        others = "; ".join(", ".join(ops) for ops in finding.other_ops)
        about += [f"It also showed with: {others}."] * bool(others)
        about += [] if is_new else [f"Known: {finding.known_as or 'the baseline has it.'}"]
        cell["message"] = f"{' '.join(about)}\n\n{cell.get('message', '')}".strip()
        cell["bundle"] = finding.bundle and str(campaign.folder.absolute() / finding.bundle)
        title = f"{ops_text(finding)} ({finding.name.rpartition('-')[2]})"
        status = Status.FAILED if is_new else Status.EXPECTED
        results.add([Cell(finding.kind, title, finding.backend, status, **cell)])
    for entry in campaign.undecided:
        title, message = f"program {entry['program']}", f"{entry['reason']}\n\n{entry['source']}"
        results.add([Cell(UNDECIDED, title, entry["backend"], Status.UNDECIDED, message=message)])
    if write_or_warn(source := campaign.folder / RESULTS_FILE, results.to_text()):
        write_or_warn(campaign.folder / PAGE_FILE, page.to_html(results, None, source))
