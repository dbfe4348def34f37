"""First settings for a site's private steps, from public facts alone. `init` and `plan` share them."""

import math

ENOUGH_STEPS = 100  # In a whole task. At the same total length, more of them add no noise.


def first_clip_norm(columns: int) -> float:
    """For a classifier of so many raw columns, or 0 if it reads none.

    A scaled number or a category adds about 1 to an input's squared norm, and so does the bias. A linear model's
    gradient is that input times its error, so this clips an example once the error is over a half.
    """
    return math.sqrt(columns + 1) / 2 if columns else 1.0
