"""A user's virtual environment and working folder, outside the checkout.

With SHARDED_CKPT_INSTALL=clean, pip installs every dependency. Otherwise the ones that the package declares, and no
others, are linked in from this environment, which takes no time and needs no index.
"""

import os
import shutil
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import ranks

CLEAN = os.environ.get("SHARDED_CKPT_INSTALL") == "clean"


class Environment:
    def __init__(self, folder, source):
        """`source` is "wheel" or "git". The latter is what has been committed."""
        self.work, self._root = folder / "work", folder / "venv"
        shutil.copytree(Path(__file__).parent / "scripts", self.work)
        shutil.copy(ranks.ROOT / "tests/support/training.py", self.work)
        venv.create(self._root, symlinks=True)
        (self.packages,) = self._root.glob("lib/*/site-packages")
        self._url = f"git+{ranks.ROOT.as_uri()}" if source == "git" else ranks.ROOT
        if source == "wheel" or not CLEAN:
            isolation = [] if CLEAN else ["--no-build-isolation", "--no-index"]
            self._pip("wheel", "--no-deps", *isolation, "--wheel-dir", folder, self._url)
            (self._wheel,) = folder.glob("*.whl")
            self._url = self._wheel.as_uri()

    def install(self, *extras):
        if not CLEAN:
            self._link(next(metadata.distributions(path=[str(self._wheel)])), extras, set())
        origin = ["--constraint", ranks.ROOT / "constraints.txt"] if CLEAN else ["--no-index"]
        self._pip("--python", self._root, "install", *origin, f"sharded-ckpt[{','.join(extras)}] @ {self._url}")

    def uninstall(self):
        self._pip("--python", self._root, "uninstall", "--yes", "sharded-ckpt")

    def run(self, program, *arguments, **settings):
        return ranks.command([self._root / "bin" / program, *arguments], self.work, PYTHONPATH=None, **settings)

    def delete(self):
        shutil.rmtree(self._root)

    def _pip(self, *arguments):
        # Unlike the ranks, pip may have an index to look up.
        resolver = {name: os.environ.get(name) for name in ranks.NO_DNS}
        ranks.command(["python", "-m", "pip", *arguments], self.work, timeout=1800, PYTHONPATH=None, **resolver)

    def _link(self, distribution, extras, seen):
        for needed in map(Requirement, distribution.requires or ()):
            wanted = not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *extras))
            if wanted and (key := (needed.name, frozenset(needed.extras))) not in seen:
                seen.add(key)
                dependency = metadata.distribution(needed.name)
                for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                    if not (self.packages / name).exists():
                        (self.packages / name).symlink_to(dependency.locate_file(name))
                self._link(dependency, needed.extras, seen)
