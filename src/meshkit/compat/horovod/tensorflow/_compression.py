"""`hvd.Compression`, which sends floats in fewer bits."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


class _Cast:
    """A compressor that casts floats to a dtype, or with None leaves them alone."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        compressed = tf.cast(tensor, self._dtype) if self._dtype and tensor.dtype.is_floating else tensor
        return compressed, tensor.dtype

    def decompress(self, tensor: Any, context: Any) -> Any:
        return tf.cast(tensor, context)


class Compression:
    """How floats travel: as they are, or as float16."""

    none = _Cast(None)
    fp16 = _Cast(tf.float16)
