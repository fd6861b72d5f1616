"""The version, and the stamp that keeps a pickle of private tables within it."""

import pickle
from typing import Any

__version__ = "0.3.0"


class Stamp:
    """It goes first in a pickle: another version would misread the tables, perhaps in silence."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _check, (__version__,)


def _check(version: str) -> None:
    """Pickles name this function, so it must stay here in every version."""
    if version != __version__:
        raise pickle.UnpicklingError(
            f"this was pickled by blocksolve {version}, and cannot be read by {__version__}; "
            "make it again from its matrix or mesh"
        )
