"""Each file in bad/ stands beside the diagnostics that it must give, and nothing more."""

import pytest

from tests.spec.text.diagnosing import FOLDER, diagnose

CASES = sorted(path for path in (FOLDER / "bad").iterdir() if path.suffix != ".expected")


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_gives_its_diagnostics(path):
    expected = path.with_suffix(".expected").read_text(encoding="utf-8")
    assert expected
    assert diagnose(path) == expected
