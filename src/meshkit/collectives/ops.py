"""Where the pickles that 0.1.0 made of the operations look for them."""

from meshkit.values.ops import MAX, MEAN, MIN, PROD, SUM

__all__ = ["MAX", "MEAN", "MIN", "PROD", "SUM"]
