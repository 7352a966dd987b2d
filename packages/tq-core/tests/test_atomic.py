import os
import resource

import pytest

from tq_core.atomic import write_file


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"the earlier contents")
    return tmp_path / "file"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_are_kept(path, mode):
    path.chmod(mode)
    write_file(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_a_new_file_has_the_usual_permissions(path):
    write_file(path.with_name("new"), b"new")
    assert path.with_name("new").stat().st_mode == path.stat().st_mode


@pytest.mark.parametrize("contents", [b"new", b"new and longer than the earlier contents"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_are_kept(path, link, contents):
    link(path, other := path.with_name("link"))
    write_file(other, contents)
    assert other.samefile(path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("has_hard_link", [False, True])
def test_running_out_of_room_leaves_the_earlier_contents(path, has_hard_link):
    if has_hard_link:
        os.link(path, path.with_name("link"))
    before, limits = set(path.parent.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_file(path, bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"the earlier contents"
    assert set(path.parent.iterdir()) == before


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write_file(f"/dev/fd/{writer}", b"new")
    assert os.read(reader, 10) == b"new"
    os.close(reader)
    os.close(writer)
