"""The handlers of torch's functions. Importing a module adds its handlers to the dispatch table."""

from . import attributes, grouped, matrix, normalization, pointwise, reductions, sorting, views  # noqa: F401
