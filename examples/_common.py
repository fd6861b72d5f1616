"""What the simulations share: options, a progress bar and a picture."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm import trange


def at_least(least: int) -> Callable[[str], int]:
    """The type of an integer option."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return int(text)

    return integer


def picture_path(text: str) -> Path:
    """The type of `--output`, so that a mistake in it is found before the simulation."""
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"{path} must end in .png, .pdf or .svg")
    return path


def progress(steps: int) -> Iterable[int]:
    """`range(steps)`, with a bar if this is a terminal."""
    return trange(steps, unit="step", leave=False, disable=None)


def save_picture(path: Path, draw: Callable[..., None], *arguments: Any) -> None:
    """Save what `draw(figure, *arguments)` draws."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    draw(figure, *arguments)
    figure.savefig(path, dpi=100)
    print(f"The picture is in {path}.")
