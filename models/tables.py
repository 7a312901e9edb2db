"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print as Markdown. Cells are plain text, since class and file names come from users."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    # So wide that no cell is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
