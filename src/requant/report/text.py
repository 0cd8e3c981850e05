"""The report for a terminal: plain lines of at most 80 columns."""

import math
from collections import Counter
from collections.abc import Iterator

from requant.options import ALLOWANCES
from requant.record import (
    Fidelity,
    Finding,
    KernelTime,
    Race,
    RegionCheck,
    Repair,
    Report,
    Score,
    Survey,
    Timing,
    Verification,
)
from requant.report.folder import PART_COLUMNS, part_cells, part_remarks
from requant.report.groups import Group, grouped
from requant.report.layout import shorten, table, wrap
from requant.report.race import CONTENDER_COLUMNS, advice, contender_cells
from requant.report.speed import in_words, speedup
from requant.report.units import (
    count,
    decibels,
    difference,
    drop,
    duration,
    figure,
    percent,
    scored_model,
    shapes,
    size,
    tally,
)

_MOST_ROWS = 8
_BAR = 20
_RELATIVE = ("agreement", "cosine", "kl", "detections", "sqnr")
"""In these the input model scores full marks."""


def summary(report: Report, *, rewrites: bool = False, next_steps: bool = True) -> Iterator[str]:
    """Sections, with a blank line between those that have something to say."""
    sections = {
        "inspect": [_model(report), _kernels(report.before), _findings(report), _prospect(report)],
        "verify": [_findings(report), _comparison(report)],
        "bench": [_timings(report.timings)],
        "race": [_findings(report), _race(report), _advice(report.race)],
        "eval": [_findings(report), _scores(report.scores)],
        "optimize": [_heading(report), *map(_part, report.parts)] if report.parts else [],
    }.get(report.command) or [
        _outcome(report),
        _gains(report, listed=rewrites),
        _ports(report),
        _rewrites(report) if rewrites else iter(()),
        _repairs(report.repairs),
        _findings(report),
        _next_steps(report) if next_steps else iter(()),
    ]
    notes = (line for note in report.notes for line in wrap(note, "note: "))
    for position, lines in enumerate(filter(None, map(list, [*sections, notes]))):
        yield from ["", *lines] if position else lines


def _part(part: Report) -> Iterator[str]:
    """One model of a folder."""
    name, verdict, *cells = part_cells(part)
    figures = ", ".join(f"{column} {cell}" for column, cell in zip(PART_COLUMNS[2:], cells, strict=True) if cell != "-")
    yield from wrap(name, rest="  ")
    for line in (f"{verdict}: {figures}", *part_remarks(part)):
        yield from wrap(line, "  ", "    ")


def _heading(report: Report) -> Iterator[str]:
    written = f" to {report.result}" if report.result else ""
    chip = f" for {report.target}" if report.target != report.format else ""
    yield from wrap(f"{report.model}{written}: {report.format}{chip}", rest="  ")


def _outcome(report: Report) -> Iterator[str]:
    yield from _heading(report)
    yield from _verdict(report.verification)


def _gains(report: Report, *, listed: bool) -> Iterator[str]:
    integer = sum(layer.integer for layer in report.layers)
    classes = Counter(str(rewrite.fidelity) for rewrite in report.rewrites)
    counts = ", ".join(f"{classes[fidelity]} {fidelity}" for fidelity in Fidelity if classes[fidelity])
    rows = {
        "accuracy": _accuracy(report),
        "budget": _budget(report),
        "layers": f"{integer} of {len(report.layers)} run on integers" if report.layers else "",
        "speed": _speed(report),
        "size": "" if report.format == "c" else _size(report.before, report.after),
        **_footprint(report),
        "rewrites": counts + ("" if listed else "; `--rewrites` names them") if counts else "nothing to rewrite",
    }
    for label, text in rows.items():
        yield from wrap(text, f"{label:10}") if text else ()


def _accuracy(report: Report) -> str:
    if not report.scores:
        return ""
    if math.isnan((last := report.scores[-1]).value):
        return f"the samples give `{last.metric}` nothing to count"
    *others, now = (figure(score.value, score.unit) for score in report.scores)
    names = [scored_model(report, score) for score in report.scores]
    beside = [f"the {name} has {was}" for name, was in zip(names, others, strict=False)]
    if last.metric in _RELATIVE:
        text = ", where ".join([f"{last.metric} against the {names[0]}: {now}", *beside[1:]])
    else:
        text = f"{last.metric}: {now} ({difference(last)}), where {' and '.join(beside)}"
    return f"{text}, on {count(last.count, 'sample')}"


def _budget(report: Report) -> str:
    if (budget := report.budget) is None or not report.scores:
        return ""
    metric, unit = report.scores[-1].metric, report.scores[-1].unit
    change = f"is worse by {drop(budget.drop, unit)}" if budget.drop > 0 else "is no worse"
    text = f"{'met' if budget.met else 'not met'}: {metric} {change}, and may be by {drop(budget.max_drop, unit)}"
    return f"{text}; stepped back to: {tally(budget.ways)}" if budget.ways else text


def _speed(report: Report) -> str:
    before, after, change = report.before, report.after, speedup(report)
    if not (change and before and after and before.seconds and after.seconds):
        return ""
    where = " in ONNX Runtime" * (report.format == "native")
    return f"{in_words(change)}: {duration(before.seconds)}{where} to {duration(after.seconds)}, on one thread"


def _size(before: Survey | None, after: Survey | None) -> str:
    if not (before and after and before.file_bytes and after.file_bytes):
        return ""
    old, new = before.file_bytes, after.file_bytes
    return f"{new / old:.2f} times as large: {size(old)} to {size(new)}"


def _footprint(report: Report) -> dict[str, str]:
    if (footprint := report.footprint) is None:
        return {}
    if footprint.operators:
        least = f"more than the {size(footprint.workspace_bytes)} that its tensors take"
        rest = "the interpreter's own data" if report.verification.npu else "the scratch buffers of CMSIS-NN"
        return {
            "arena": least if footprint.arena_bytes is None else f"{footprint.arena_bytes:,} bytes, besides {rest}",
            "operators": ", ".join(footprint.operators),
        }
    workspace = f"{size(footprint.workspace_bytes)} of workspace"
    if report.format != "c":
        return {"memory": f"{workspace} for each run"}
    ports = sum(port.nbytes for port in footprint.ports)
    return {
        "flash": f"{size(footprint.constant_bytes)} of constants, besides the kernels' code",
        "RAM": f"{workspace}, and {size(ports)} for the inputs and outputs",
    }


def _ports(report: Report) -> Iterator[str]:
    if report.footprint is not None and report.format in ("c", "tflite"):
        rows = [
            [port.role, port.name, f"{port.dtype}{list(port.shape)}"]
            + (["-", "-"] if port.scale is None else [f"{port.scale:.7g}", str(port.zero_point)])
            for port in report.footprint.ports
        ]
        yield from table([["role", "name", "type", "scale", "zero point"], *rows], left=3)


def _rewrites(report: Report) -> Iterator[str]:
    for fidelity in Fidelity:
        if names := Counter(rewrite.name for rewrite in report.rewrites if rewrite.fidelity == fidelity):
            # The count stays on the line of its name.
            lines = wrap(", ".join(f"{n}~{name}" for name, n in names.most_common()), f"{fidelity:10}")
            yield from (line.replace("~", " ") for line in lines)


def _repairs(repairs: list[Repair]) -> Iterator[str]:
    if not repairs:
        return
    rows = [
        [each.tensor, each.now.split(",")[0].replace(" with", ","), decibels(each.alone_db)]
        for each in repairs[:_MOST_ROWS]
    ]
    yield from table([["repaired tensor", "now", "SQNR alone"], *rows], left=2)
    if len(repairs) > _MOST_ROWS:
        yield f"  and {len(repairs) - _MOST_ROWS} more, none of them worse; `--report FILE` lists them"


def _next_steps(report: Report) -> Iterator[str]:
    steps = []
    for allow, number in Counter(rewrite.allow for rewrite in report.withheld).items():
        flags = "--samples FILE --allow calibrate" if allow == "calibrate" else f"--allow {allow}"
        flags = f"`{flags}`{' in place of `--exact`' * report.exact}"
        purpose = f", to {ALLOWANCES[allow]}" if allow in ALLOWANCES else ""
        refused = f"`--exact` refused {count(number, 'rewrite')}"
        steps.append(f"{flags} would add {count(number, 'lossy rewrite')}{purpose}" if allow else refused)
    if report.verification.passed and report.verification.inputs == "generated":
        steps.append("`--samples FILE` verifies on real inputs, and measures the accuracy")
    elif report.verification.passed and report.scores and report.scores[-1].metric in _RELATIVE and not steps:
        steps.append("`--metric NAME` scores the result in your own metric, on all the samples")
    for position, step in enumerate(steps):
        yield from wrap(step, f"{'' if position else 'next':10}")


def _findings(report: Report) -> Iterator[str]:
    for position, group in enumerate(grouped(report.findings)):
        yield from [""] if position else []
        yield from _group(group)


def _group(group: Group) -> Iterator[str]:
    lines = list(diagnostic(group.first))
    at = next((at for at, line in enumerate(lines) if line.startswith("  help:")), len(lines))
    if group.others:
        together = f", {percent(group.share)} of the run time in all" if group.share else ""
        lines[at:at] = wrap(f"{len(group.others)} more like it{together}", "  note: ")
    yield from lines


def diagnostic(finding: Finding) -> Iterator[str]:
    cost = f" ({percent(finding.share)} of the run time)" if finding.share else ""
    yield from wrap(f"{finding.severity}[{finding.code}]: {finding.message}{cost}", rest="    ")
    for note in finding.notes:
        yield from wrap(note, "  note: ")
    if finding.help:
        yield from wrap(finding.help, "  help: ", whole=True)


def _model(report: Report) -> Iterator[str]:
    survey = report.before
    if survey is None:
        return
    facts = [f"opset {survey.opset}", count(survey.node_count, "node")]
    facts += [] if survey.file_bytes is None else [size(survey.file_bytes)]
    facts += [f"from {survey.producer}"] if survey.producer else []
    yield from wrap(f"{survey.name}: {', '.join(facts)}", rest="  ")
    source = "read from ONNX Runtime" if survey.evidence == "runtime" else "predicted"
    layers = f"{survey.integer_layers} of {survey.integer_layers + survey.float_layers} run on integers"
    rows = {
        "dialect": survey.dialect,
        "activations": tally(survey.activations),
        "weights": tally(survey.weights),
        "layers": f"{layers} in {report.target} ({source})",
    }
    for label, text in rows.items():
        yield from wrap(text, f"  {label:13}")


def _kernels(survey: Survey | None) -> Iterator[str]:
    total = 0.0 if survey is None else sum(kernel.seconds or 0 for kernel in survey.kernels)
    if survey is None or not total:
        return
    shown, rest = survey.kernels[:_MOST_ROWS], survey.kernels[_MOST_ROWS:]

    def row(op: str, arithmetic: str, kernels: list[KernelTime]) -> list[str]:
        seconds = sum(kernel.seconds or 0 for kernel in kernels)
        bar = ("#" * round(_BAR * seconds / total)).ljust(_BAR)
        return [op, arithmetic, str(sum(k.count for k in kernels)), duration(seconds), percent(seconds / total), bar]

    rows = [row(kernel.op, kernel.arithmetic, [kernel]) for kernel in shown]
    rows += [row("others", "", rest)] if rest else []
    yield f"time by kernel, of {duration(survey.seconds or total)} on one thread:"
    yield from table(rows, left=2)


def _prospect(report: Report) -> Iterator[str]:
    survey, attainable = report.before, report.attainable_layers
    if survey is not None and attainable is not None and attainable > survey.integer_layers:
        total = survey.integer_layers + survey.float_layers
        yield f"`requant optimize` would put {attainable} of {total} layers on integers."
    if report.findings:
        yield "`requant explain CODE` describes a finding, and `--json` lists every node."
    else:
        yield "No findings."


def _scores(scores: list[Score]) -> Iterator[str]:
    for position, metric in enumerate(dict.fromkeys(score.metric for score in scores)):
        own = [score for score in scores if score.metric == metric]
        yield from [""] if position else []
        yield from wrap(f"{metric}, on {count(own[0].count, 'sample')}", rest="  ")
        yield from table([each.model, each.runtime, figure(each.value, each.unit), difference(each)] for each in own)
    if len({score.model for score in scores}) > 1:
        yield ""
        yield "After each score: its difference to the first model's, +/- one standard error."


def _verdict(record: Verification) -> Iterator[str]:
    if record.status == "skipped":
        for note in record.notes or ["not verified"]:
            yield from wrap(note, rest="  ")
        return
    what = count(record.sample_count, "sample" if record.inputs == "samples" else "generated input")
    what += f" and {count(record.variation_count, 'variation')}" if record.variation_count else ""
    regions = f"{count(len(record.regions), 'region')} " if record.regions else ""
    yield from wrap(f"verification {record.status}: {regions}in {record.runtime}, on {what}", rest="  ")
    outputs = sorted(record.outputs_db.items(), key=lambda item: item[1])
    for name, value in outputs[:_MOST_ROWS]:
        yield from wrap(f"`{name}`: {decibels(value)}{' SQNR' * math.isfinite(value)} end to end", "  ", "    ")
    if len(outputs) > _MOST_ROWS:
        yield f"  and {len(outputs) - _MOST_ROWS} more outputs, none of them worse"
    if record.decoding:
        uses = ", ".join(f"{check.use} {decibels(check.sqnr_db)}" for check in record.decoding)
        how = "as a decoder" if any(x.use in ("prefill", "decode") for x in record.decoding) else "beyond the samples"
        yield from wrap(f"{how}, in its worst output: {uses}", "  ", "    ")
    for note in record.notes:
        yield from wrap(note, "  note: ")
    if record.unexercised:
        more = f"; and {len(record.unexercised) - _MOST_ROWS} more" if len(record.unexercised) > _MOST_ROWS else ""
        yield from wrap(f"never exercised: {'; '.join(record.unexercised[:_MOST_ROWS])}{more}", "  note: ")


def _comparison(report: Report) -> Iterator[str]:
    record = report.verification
    yield from wrap(f"{report.result} against {'itself' if report.result == report.model else report.model}", rest="  ")
    yield from _verdict(record)
    wrong = [check for check in record.regions if not check.passed]
    inexact = sorted((c for c in record.regions if c.sqnr_db < math.inf), key=lambda check: check.sqnr_db)
    if wrong or inexact:
        yield ""
        yield f"{count(len(wrong), 'wrong region')}, in running order:" if wrong else "the least precise regions:"
        rows = map(_region, wrong[:_MOST_ROWS] or inexact[:3])
        yield from table([["node", "op", "steps", "limit", "SQNR"], *rows], left=2)
    if record.failure:
        yield ""
        yield from wrap(record.failure, "error: ")


def _region(check: RegionCheck) -> list[str]:
    steps, limit = ("-" if each is None else f"{each:g}" for each in (check.steps, check.limit))
    return [check.node, shorten(check.op, 20), steps, limit, decibels(check.sqnr_db)]


def _timings(timings: list[Timing]) -> Iterator[str]:
    for group in dict.fromkeys(timing.group for timing in timings):
        yield from _timed_together([timing for timing in timings if timing.group == group])
    if timings:
        yield "Spread is the interquartile range. Ratio is time over the first model's."


def _timed_together(timings: list[Timing]) -> Iterator[str]:
    first = timings[0]
    runtimes = " and ".join(dict.fromkeys(timing.runtime for timing in timings))
    yield f"{count(first.runs, 'interleaved run')} in {runtimes}, on {count(first.threads, 'thread')}"
    for inputs in dict.fromkeys(shapes(timing.input_shapes) for timing in timings):
        yield from wrap(inputs, "  inputs: ")
    yield ""
    rows = [["model", "median", "spread", "ratio", "size", "load"]]
    for timing in timings:
        spread = (timing.quartiles[-1] - timing.quartiles[0]) / timing.seconds if timing.seconds else 0
        figures = [duration(timing.seconds), percent(spread), f"{timing.ratio:.2f}"]
        rows.append([timing.model, *figures, size(timing.file_bytes), duration(timing.load_seconds)])
    yield from table(rows)
    yield ""


def _race(report: Report) -> Iterator[str]:
    if (race := report.race) is None:
        return
    yield from wrap(f"{report.model}: interleaved runs on {count(race.threads, 'thread')}", rest="  ")
    for inputs in race.input_shapes:
        yield from wrap(shapes(inputs), "  inputs: ")
    yield ""
    yield from table([CONTENDER_COLUMNS, *map(contender_cells, race.contenders)], left=3)
    if explained := [each for each in race.contenders if each.cause]:
        yield ""
    for each in explained:
        yield from wrap(f"{each.runtime}{f', {each.kind}' * (each.status != 'missing')}: {each.cause}", "  ", "    ")


def _advice(race: Race | None) -> Iterator[str]:
    if race is not None and (winner := race.winner) is not None:
        yield from wrap(advice(race), rest="  ", whole=True)
        if winner.compiled and not winner.path:
            yield "  help: `-o FOLDER` writes the files"
