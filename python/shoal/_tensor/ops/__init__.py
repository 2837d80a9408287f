"""The handlers of torch's functions. Importing a module adds its handlers to the dispatch table."""

from . import (  # noqa: F401
    attributes,
    grouped,
    lists,
    matrix,
    normalization,
    pointwise,
    reductions,
    sorting,
    views,
)
