"""The handlers of torch's functions. Importing a module adds its handlers to the dispatch table."""

from . import (  # noqa: F401
    attributes,
    channel_norms,
    composites,
    families,
    grouped,
    indexing,
    lists,
    losses,
    matrix,
    normalization,
    pointwise,
    products,
    reductions,
    sorting,
    statistics,
    views,
)
