"""Terminal output. Results go to standard output, and progress to standard error."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from netlathe_service.schemas import BatchView, EventView, JobView

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from netlathe_service.clients.base import ProgressCallback

# Markup and emoji codes are off, because the output contains users' text.
stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)
LEVEL_STYLES = {"info": "", "warning": "yellow", "error": "red"}


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot control the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )


def print_output(text: str, style: str = "", console: Console = stdout_console) -> None:
    """Print a line of a command's result."""
    console.print(escape_control_characters(text), style=style, soft_wrap=True)


def print_diagnostic(text: str, style: str = "") -> None:
    """Print a line to standard error."""
    print_output(text, style, stderr_console)


def print_table(column_names: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Print a table. A column whose name ends in `>` is right-aligned."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in column_names:
        table.add_column(
            name.rstrip(">"), justify="right" if name.endswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    # In a pipe, rows are not wrapped.
    console = stdout_console if stdout_console.is_terminal else Console(width=10_000)
    console.print(table)


def print_legend(colors: Mapping[str, str]) -> None:
    """Print each label beside a swatch of its color."""
    for label, color in colors.items():
        swatch = Text(f"\N{BLACK SQUARE} {color}", color)
        stdout_console.print(swatch, escape_control_characters(label), soft_wrap=True)


def print_event(event: EventView, console: Console = stderr_console) -> None:
    """Print an event with its local time and its step."""
    step_prefix = f"{event.step}: " if event.step else ""
    line = f"{event.at.astimezone():%H:%M:%S} {step_prefix}{event.text}"
    print_output(line, LEVEL_STYLES[event.level], console)


def format_job_status(job: JobView) -> str:
    """Return the job's state, with its queue position or its remaining time."""
    if job.no_worker:
        return "waiting for a worker"
    if job.place_in_queue:
        return f"queued, position {job.place_in_queue}"
    if job.seconds_left is not None:
        return f"{job.state}, about {timedelta(seconds=round(job.seconds_left))} remaining"
    return job.state


def format_batch_status(batch: BatchView) -> str:
    """Return the batch's job count in each state."""
    return ", ".join(f"{count} {state}" for state, count in batch.counts.items() if count)


def create_progress() -> "Progress":
    """Return a progress display, which is disabled unless standard error is a terminal."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=stderr_console,
        transient=True,
        refresh_per_second=2,
        disable=not stderr_console.is_terminal,
    )


@contextmanager
def track_job_progress() -> Iterator["ProgressCallback"]:
    """Yield a callback that prints events, and a progress bar for the job and each running step."""
    with create_progress() as progress:
        job_task = progress.add_task("job", total=1, detail="")
        step_tasks: dict[str, TaskID] = {}
        was_without_worker = False

        def update_progress(job: JobView, events: list[EventView]) -> None:
            nonlocal was_without_worker
            for event in events:
                if event.level != "error":  # the command prints the error as its last line
                    print_event(event)
            if job.no_worker and not was_without_worker:
                print_diagnostic("No running worker can take this job. It stays queued.", "yellow")
            was_without_worker = job.no_worker
            progress.update(job_task, completed=job.progress, detail=format_job_status(job))
            for step in step_tasks.keys() - {activity.step for activity in job.activity}:
                progress.remove_task(step_tasks.pop(step))
            for activity in job.activity:
                if activity.step not in step_tasks:
                    step_tasks[activity.step] = progress.add_task(activity.step, total=1, detail="")
                progress.update(
                    step_tasks[activity.step], completed=activity.fraction, detail=activity.phase
                )

        yield update_progress
