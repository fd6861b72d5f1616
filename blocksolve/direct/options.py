"""The options of a numeric factorization."""

from typing import Any, NamedTuple

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends import backend_of, choose_backend
from blocksolve.backends.protocol import Backend, DType
from blocksolve.matrix.indices import check_choice
from blocksolve.matrix.reading import Stored


class Options(NamedTuple):
    """What a factor keeps for life."""

    backend: Backend
    dtype: DType
    batch: int | None
    raises: bool
    uplo: Uplo  # for later matrices that have none of their own


def check_options(stored: Stored, assume_a: Any, device: Any, errors: Any) -> Options:
    check_choice("assume_a", assume_a, ("pos",))
    raises = check_choice("errors", errors, ("raise", "status")) == "raise"
    return Options(
        choose_backend(device, backend_of(stored.values)),
        stored.dtype,
        stored.batch,
        raises,
        stored.pattern.uplo,
    )
