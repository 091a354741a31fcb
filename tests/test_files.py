import pytest

from tilecast import InputError
from tilecast.files import replacing, write_text


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(InputError, match="No space left"), replacing(path) as draft:
        draft.write_text("half of the n")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("report.html", "old")]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*absent"):
        write_text(tmp_path / "absent" / "report.html", "new")
