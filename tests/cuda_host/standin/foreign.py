"""A GPU tensor of some other library, as far as DLPack shows it."""

from tests.cuda_host.standin.arrays import export
from tests.cuda_host.standin.streams import Stream


class ForeignTensor:
    """Shares memory with the stand-in's `array`. Its library works on `stream`."""

    def __init__(self, array, stream=Stream.null):
        self._array = array
        self._stream = stream
        self.shape = array.shape

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return export(self._array, self._stream, stream)

    def __array__(self, *arguments, **options):
        raise TypeError("a GPU tensor cannot be converted to a NumPy array")
