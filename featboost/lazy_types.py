"""Aliases of slow-to-import types, for public signatures.

`inspect.signature` evaluates annotations, so a name imported only for type checking makes it raise.
An alias exists at run time, and its value is not evaluated.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import matplotlib.axes
    import pandas

type Axes = matplotlib.axes.Axes
type DataFrame = pandas.DataFrame
