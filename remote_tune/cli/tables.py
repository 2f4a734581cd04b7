"""Tables for the terminal, in which no cell is ever read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*(Text("".join(filter(str.isprintable, str(cell)))) for cell in row))
    return result


def console() -> Console:
    """Output that goes to a pipe is not wrapped."""
    terminal = Console()
    return terminal if terminal.is_terminal else Console(width=1000)
