"""GPU tensors of other libraries, as far as DLPack shows them."""

from tests.cuda_host.standin.arrays import Capsule, export
from tests.cuda_host.standin.streams import Stream, queue_of


class ForeignTensor:
    """Shares memory with the stand-in's `array`. Its library, like PyTorch, works on `stream`."""

    def __init__(self, array, stream=Stream.null):
        self._array = array
        self._stream = stream
        self.shape = array.shape

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return export(self._array, self._stream, stream, self)

    def __array__(self, *arguments, **options):
        raise TypeError("a GPU tensor cannot be converted to a NumPy array")


class Temporary(ForeignTensor):
    """Once nothing refers to it, its library at once fills the memory with something else."""

    def __del__(self):
        self._array._view.fill(float("nan"))


class WarpArray(ForeignTensor):
    """Warp knows only the first version of the protocol."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class JaxArray(ForeignTensor):
    """JAX takes any number for a stream's handle, -1 too. Given none, it waits on the host."""

    __module__ = "jaxlib._jax"

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream is None:
            queue_of(self._stream.ptr).marker()()
            return Capsule(self._array, self)
        queue_of(stream)
        return super().__dlpack__(stream=stream)
