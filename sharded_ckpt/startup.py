"""Runs at every interpreter start, from a .pth file, and arranges to hear when a host library is imported.

Accelerate has no plugin entry point and rejects unknown config keys, so this is the only way in that needs no change
to a script. It must stay cheap: it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# A host's module, and the module of ours whose `attach` is given it once it has been imported.
_watched = {"accelerate.commands.config.config_args": "accelerate_ckpt.patches"}
_WHEN_SWITCHED_ON = {
    "accelerate.accelerator": "accelerate_ckpt.patches",
    "transformers.trainer_utils": "accelerate_ckpt.patches",
    "lightning.fabric": "lightning_ckpt.patches",
    "lightning_fabric": "lightning_ckpt.patches",
}


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = _watched.get(name) or (_WHEN_SWITCHED_ON[name] if name in _WHEN_SWITCHED_ON and _may_be_on() else None)
        if ours is None:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec.loader, ours)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, ours: str) -> None:
        self._loader = loader
        self._ours = ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _attach(self._ours, module)


def _attach(ours: str, module: Any) -> None:
    __import__(ours, fromlist=["attach"]).attach(module)


def _may_be_on() -> bool:
    settings = (os.environ.get(name, "") for name in ("SHARDED_CKPT", "ACCELERATE_SHARDED_CKPT"))
    return any(setting.strip().lower() not in ("", "0", "false", "no", "off") for setting in settings)


def install() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def when_imported(name: str, ours: str) -> None:
    """Give a host's module to `attach` in a module of ours, now or as soon as it is imported."""
    install()
    if _watched.get(name) != ours:
        _watched[name] = ours
        if name in sys.modules:
            _attach(ours, sys.modules[name])
