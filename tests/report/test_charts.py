import math

from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.report.render import charts


def vertices(line):
    return [tuple(map(float, pair.split(","))) for pair in line.path.replace("M", " ").split()]


def test_points_lie_where_the_axes_say():
    chart = charts.line_chart("", "", {"a": [(40, 8.0), (10, 2.0)]}, covering=[0], limit=(6, "budget"))
    assert chart.x.ticks == ((0, "0"), (25, "10"), (50, "20"), (75, "30"), (100, "40"))
    assert chart.y.ticks == ((0, "0"), (25, "2"), (50, "4"), (75, "6"), (100, "8"))
    assert vertices(chart.lines[0]) == [(25, 75), (100, 0)]
    assert chart.limit == (25, "budget")


def test_bars_are_in_proportion():
    chart = charts.bar_chart("", [("a", 1, True), ("b", 4, False)], str)
    assert chart.bars == (("a: 1", 25, True), ("b: 4", 100, False))


def test_values_that_are_not_finite_leave_gaps_and_are_counted():
    values = [1, 2, math.nan, 3, math.inf, 4, 5]
    chart = charts.line_chart("", "", {"a": list(enumerate(values))})
    assert chart.lines[0].path.count("M") == 2
    assert len(chart.lines[0].dots) == 5
    assert "2 values" in chart.note


def test_a_million_points_are_thinned_and_keep_their_spikes():
    points = [(round_, 1.0) for round_ in range(1_000_001)]
    points[250_001], points[750_001] = (250_001, 2.0), (750_001, 0.0)
    drawn = vertices(charts.line_chart("", "", {"a": points}).lines[0])
    assert len(drawn) < 1000
    assert {(0, 50), (25, 0), (75, 100), (100, 50)} <= set(drawn)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 10**9), st.floats()), max_size=5))
def test_any_curve_stays_inside_labelled_axes(points):
    chart = charts.line_chart("", "", {"a": points})
    dots = [dot for line in chart.lines for dot in line.dots]
    assert len(dots) == sum(math.isfinite(value) for _, value in points)
    assert all(0 <= position <= 100 for dot in dots for position in dot)
    for axis in (chart.x, chart.y):
        assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 6
