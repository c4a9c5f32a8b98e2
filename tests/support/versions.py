"""What the oldest libraries that we support lack."""

from importlib import metadata

import pytest
from packaging.version import Version


def older_than(package, version):
    return Version(metadata.version(package)) < Version(version)


def needs(package, version):
    return pytest.mark.skipif(older_than(package, version), reason=f"needs {package} {version}")
