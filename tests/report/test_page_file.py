import pytest

from task_builder import InputError
from task_builder.report.render.page import PageOutput


def test_a_command_makes_the_folder_and_replaces_its_own_page(tmp_path):
    name = tmp_path / "new/folder/page.HTML"
    page = PageOutput.claim(name, "plan", "--report")
    assert not (tmp_path / "new").exists()
    page.write("first", private=True)
    PageOutput.claim(name, "plan", "--report").write("second ε")
    assert page.path.read_text(encoding="utf-8").startswith("second ε")
    assert page.path.stat().st_mode & 0o777 == 0o600
    assert list(page.path.parent.iterdir()) == [page.path]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("index.html", "not a page that plan wrote"),
        ("audit.html", "not a page that plan wrote"),
        ("folder.html", "names a folder"),
        ("spec.textproto", "name must end in"),
        ("index.html/page.html", "cannot write the page in"),
        ("n" * 300 + ".html", "File name too long"),
    ],
    ids=lambda value: value[:20],
)
def test_nothing_else_is_replaced(tmp_path, name, message):
    (tmp_path / "index.html").write_text("mine")
    (tmp_path / "folder.html").mkdir()
    PageOutput.claim(tmp_path / "audit.html", "audit", "--output").write("findings")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        PageOutput.claim(tmp_path / name, "plan", "--report").write("page")
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
