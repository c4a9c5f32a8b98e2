"""The oldest versions that we declare are the ones that `make test-compat` installs."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sharded_ckpt import CheckpointError
from sharded_ckpt.integration.versions import SUPPORTED, require_version
from tests.support.ranks import ROOT


def declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    return {each.name: each.specifier for lines in lists for each in map(Requirement, lines)}


def test_each_lower_bound_is_pinned_for_the_oldest_environment():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    bounds = {name: oldest for name, (oldest, _) in SUPPORTED.items()}
    bounds |= {name: each.version for name, ranges in declared().items() for each in ranges if each.operator == ">="}
    assert bounds.keys() >= declared().keys()
    assert {name: Version(pins[name]) for name in bounds} == {name: Version(each) for name, each in bounds.items()}


@pytest.mark.parametrize("host", ["lightning", "accelerate"])
def test_an_extra_installs_the_versions_that_its_integration_accepts(host):
    assert declared()[host] == SpecifierSet(">={},<{}".format(*SUPPORTED[host]))


@pytest.mark.parametrize("version", ["4.9.0", "4.57.0", "6.0.0.dev0"])
def test_a_host_outside_its_range_is_refused(version):
    with pytest.raises(CheckpointError, match=f"does not support transformers {version}"):
        require_version("transformers", version)
