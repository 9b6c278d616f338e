"""Compare runs: their results, time and differing settings, with mean and std over seeds; and their curves."""

import csv
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfsight.utils.errors import UserError
from selfsight.utils.log import printable
from selfsight.utils.runs.results import (
    NO_RESULTS,
    PREFIXES,
    Result,
    differing_settings,
    group_by_seed,
    mean_and_std,
    read_result,
    split_metric,
    with_data,
)
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import Scope, Section, declared_flags, flag
from selfsight.utils.settings.sources import Sources, show
from selfsight.utils.settings.tool_flags import OverwriteFlags, output_flag
from selfsight.utils.settings.training_flags import TrainingSettings
from selfsight.utils.setup.launch import run_tool
from selfsight.utils.spreadsheet import as_text

if TYPE_CHECKING:
    import numpy as np

Groups = Sequence[Sequence[Result]]
BOOKKEEPING = ("tfboard", "wandb", "keep_checkpoints")


@dataclass(frozen=True)
class CompareSettings(Section):
    title = "output"

    runs: tuple[str, ...] = flag(
        "the run folders to compare", (), nargs="*", metavar="RUN", title="runs", is_positional=True
    )
    output: str | None = output_flag("also draw the training curves into this .png file")
    replacing: OverwriteFlags = OverwriteFlags()
    format: str = flag("format of the printed table", "text", choices=["text", "csv", "markdown"])
    metric: tuple[str, ...] = flag(
        "the metrics to show, such as balanced_acc1. Put cv_, test_ or eval_ before a name for its score in "
        "cross-validation, on the test set or in the latest --eval (default: the one that chooses each run's best "
        "checkpoint)",
        (),
        nargs="+",
        metavar="NAME",
    )


def build_parser() -> Parser:
    example = "python -m tools.compare runs/a runs/b runs/c --output curves.png"
    return Parser(__doc__, example, CompareSettings)


def compare(sources: Sources) -> None:
    settings = sources.resolve(CompareSettings)
    if not settings.runs:
        raise UserError("Name the run folders, before any flag. See --help.")
    output = ToolOutput.of(sources).require_png() if settings.output else None
    folders = {Path(run).resolve(): Path(run) for run in settings.runs}.values()
    # runs/* also matches logs and pictures.
    results = [read_result(folder) for folder in [path for path in folders if not path.is_file()] or folders]
    asked = [full_name(metric, results) for metric in settings.metric]
    metrics = list(dict.fromkeys(asked or (name for result in results for name in result.columns)))
    results = with_data(results)
    differing = differing_settings(results, _without_effect())
    groups = group_by_seed(results, differing)
    if output:
        output.write_picture(draw_curves(groups, [name for name in metrics if any(r.curve(name) for r in results)]))
    header, rows = tabulate(groups, metrics, differing, is_for_reading=settings.format != "csv")
    {"text": print_text, "csv": print_csv, "markdown": print_markdown}[settings.format](header, rows)
    for group in groups[1:] if settings.format == "text" else ():
        if lines := verdicts(group, groups[0], metrics):
            print("", *map(printable, lines), sep="\n")


def full_name(metric: str, results: Sequence[Result]) -> str:
    """A name may go without its prefix if the runs have that metric on only one set."""
    known = {name for result in results for name in result.metrics}
    meanings = [metric] if metric in known else [prefix + metric for prefix in PREFIXES if prefix + metric in known]
    if not meanings:
        raise UserError(f"No run has the --metric {metric}. They have {', '.join(sorted(known - NO_RESULTS))}.")
    if len(meanings) > 1:
        raise UserError(f"The runs have {metric} on several sets. Give --metric {' or '.join(meanings)}.")
    return meanings[0]


def verdicts(group: Sequence[Result], first: Sequence[Result], metrics: Sequence[str]) -> list[str]:
    """A row against the first, by each of the metrics for which both were scored on the same images."""
    results = [*group, *first]
    shared = [metric for metric in metrics if all(result.score(metric) is not None for result in results)]
    kept = [metric for metric in shared if all(_images_of(result, metric) for result in results)]
    if paired := [metric for metric in kept if len({_images_of(result, metric) for result in results}) == 1]:
        return [_verdict(group, first, metric) for metric in paired]
    if kept:
        reason = "their images, labels or groups differ"
    elif shared:
        reason = f"an interval needs results by image, and the runs keep none for {shared[-1]}"
    else:
        reason = "no column has a score for both"
    have_ended = all(result.final_scores for result in results)
    return [f"{name_of(group)} cannot be paired with {name_of(first)}: {reason}."] if have_ended else []


def _verdict(group: Sequence[Result], first: Sequence[Result], metric: str) -> str:
    difference, margin = paired_difference(group, first, metric)
    return (
        f"{name_of(group)} against {name_of(first)}: {metric} {difference:+.3g} "
        f"({difference - margin:+.3g} to {difference + margin:+.3g}, paired, 95%), "
        f"so {'they really differ' if abs(difference) > margin else 'that may be chance'}."
    )


def _images_of(result: Result, metric: str) -> str | None:
    """Equal for runs that were scored on the same images and groups. None if the metric has no replicates."""
    prefix, name = split_metric(metric)
    jackknife = result.sets[prefix].jackknife if prefix in result.sets else {}
    return jackknife["set"] if name in jackknife.get("replicates", {}) else None


def paired_difference(group: Sequence[Result], first: Sequence[Result], metric: str) -> tuple[float, float]:
    """Of the two rows' mean scores, and the margin of its 95% interval."""
    import numpy as np

    from selfsight.utils.evaluation import intervals

    prefix, name = split_metric(metric)
    sets = [result.sets[prefix] for result in (*group, *first)]
    jackknives = [scored.jackknife for scored in sets]
    if all(name in own.get("right", {}) for own in jackknives):
        replicates = [intervals.replicates_of_percentage(own["right"][name], own["images"]) for own in jackknives]
    else:
        replicates = [own["replicates"][name] for own in jackknives]
    margin = intervals.margin_of_error(np.mean(replicates[: len(group)], 0) - np.mean(replicates[len(group) :], 0))
    own, other = (mean_and_std([result.score(metric) for result in side])[0] or 0 for side in (group, first))
    # Models that agree on all or nearly all of these images may still disagree on others.
    if name in ("acc1", "acc5") or np.isclose(margin, 0):
        draws = sets[0].scores.get("groups", sets[0].scores["images"])
        margin = max(margin, intervals.unseen_fraction(draws) * (100 if first[0].is_percentage(name) else abs(other)))
    return own - other, margin * (intervals.WIDENING if prefix == "cv_" else 1)


def _without_effect() -> list[str]:
    """The flags that say where and how fast a run goes. Precision may change its result."""
    on_machine = [name for name, each in declared_flags(TrainingSettings).items() if each.scope & Scope.MACHINE]
    return [name for name in (*on_machine, *BOOKKEEPING) if name != "precision"]


def name_of(group: Sequence[Result]) -> str:
    names = [str(result.folder) for result in group]
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    start = "".join(letters[0] for letters in shared)
    return names[0] if len(names) == 1 else f"{start}{{{','.join(name.removeprefix(start) for name in names)}}}"


def tabulate(
    groups: Groups, metrics: Sequence[str], differing: Sequence[str], *, is_for_reading: bool
) -> tuple[list[str], list[list[Any]]]:
    """For reading, mean and std share a cell."""
    shows_time = not is_for_reading or any(result.minutes is not None for group in groups for result in group)
    measured = [*metrics, "train_minutes"] if shows_time else metrics
    spread = measured if is_for_reading else [name + part for name in measured for part in ("", "_std")]
    rows = []
    for group in groups:
        first, planned = group[0], group[0].settings["max_epoch"]
        values = [[result.score(metric) for result in group] for metric in metrics]
        row: list[Any] = [
            name_of(group),
            len(group),
            first.epochs
            if first.epochs >= planned or (first.final_scores and not first.epochs)
            else f"{first.epochs} of {planned}",
        ]
        if shows_time:
            values.append([result.minutes for result in group])
        for mean, std in map(mean_and_std, values):
            if is_for_reading:
                row.append("" if mean is None else f"{mean:.4g}" + ("" if std is None else f" ± {std:.2g}"))
            else:
                row += [None if value is None else float(f"{value:.6g}") for value in (mean, std)]
        for value in map(first.settings.get, differing):
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            row.append(value if type(value) in (int, float) else "" if value is None else show(value))
        rows.append(row)
    header = ["run", "seeds", "epochs", *spread]
    return header + [f"{name}_setting" if name in header else name for name in differing], rows


def _cells(header: list[str], rows: list[list[Any]]) -> list[list[str]]:
    return [[printable(show(cell)) for cell in row] for row in (header, *rows)]


def print_text(header: list[str], rows: list[list[Any]]) -> None:
    cells = _cells(header, rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_markdown(header: list[str], rows: list[list[Any]]) -> None:
    marks = r"[\\`*|<>\[\]~$&]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word means nothing
    top, *cells = ([re.sub(marks, r"\\\g<0>", cell) for cell in row] for row in _cells(header, rows))
    for row in (top, ["---"] * len(top), *cells):
        print(f"| {' | '.join(row)} |")


def print_csv(header: list[str], rows: list[list[Any]]) -> None:
    safe = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows))
    csv.writer(sys.stdout, lineterminator="\n").writerows(safe)


def draw_curves(groups: Groups, metrics: Sequence[str]) -> "np.ndarray":
    """A panel for the loss and for each metric. A band spans the seeds."""
    import numpy as np
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(["loss", *metrics]))
    figure = Figure((max(5 * len(panels), 8), 4 + 0.25 * len(groups)), dpi=120, layout="constrained")
    lines = {}
    for axes, metric in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(xlabel="epoch", ylabel="training loss" if metric == "loss" else metric)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
        for number, group in enumerate(groups):
            curves = [result.curve(metric) for result in group]
            epochs = [epoch for epoch in curves[0] if all(epoch in curve for curve in curves)]
            values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
            style = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3], "marker": "."}
            (lines[number],) = axes.plot(epochs, values.mean(0), **style)
            axes.fill_between(epochs, values.min(0), values.max(0), color=f"C{number}", alpha=0.2, linewidth=0)
    legend = figure.legend(lines.values(), ["run"] * len(groups), loc="outside lower left", frameon=False)
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=printable(name_of(group)), parse_math=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), compare, argv)


if __name__ == "__main__":
    main()
