import tarfile

import pytest

from tests.foreign.make_snapshot import ARCHIVE


@pytest.fixture(scope="session")
def snapshots(tmp_path_factory):
    root = tmp_path_factory.mktemp("snapshots")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return root
