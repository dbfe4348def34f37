import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.figures import at_most


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (0.1, "0.1"), (1.3, "1.3"), (9.99971, "10"), (10.0001, "10.01"), (10851.2, "10,852")],
)
def test_figures_are_short(value, text):
    assert at_most(value) == text


@settings(derandomize=True)
@given(st.floats(1e-300, 1e300))
def test_figures_never_round_down(value):
    assert value <= float(at_most(value).replace(",", "")) <= value * 1.0011
