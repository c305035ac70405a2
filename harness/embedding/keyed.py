"""What `serrate.nn` reads of TorchRec's `KeyedJaggedTensor`, for use without TorchRec."""

from itertools import pairwise


class Keyed:
    def __init__(self, keys, values, offsets):
        self._keys, self._values, self._offsets = keys, values, offsets
        self._ends = offsets[:: self.stride()].tolist()

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def offsets(self):
        return self._offsets

    def offset_per_key(self):
        return self._ends

    def length_per_key(self):
        return [end - start for start, end in pairwise(self._ends)]

    length_per_key_or_none = length_per_key

    def stride(self):
        return (len(self._offsets) - 1) // len(self._keys)

    def weights_or_none(self):
        return None

    def variable_stride_per_key(self):
        return False
