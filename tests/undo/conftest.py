import pytest

from .guest import Guest, fill


@pytest.fixture
def guest(tmp_path):
    guest = Guest(tmp_path)
    fill(guest.project, {"a.txt": "one\ntwo\n", "data/b.csv": "1,2\n", "data/deep/c": "c"})
    yield guest
    guest.recorder.close()
