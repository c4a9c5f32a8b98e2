"""What callbacks have frozen or unfrozen since training began. No `state_dict` holds it, and they do it only once."""

from typing import Any

from torch import nn

from sharded_ckpt.integration.stock import without_wrappers


class FrozenParts:
    """Only changes are stored, so a script that now starts with other parts frozen gets its way."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._switches = _switches_in(module)
        self._at_start = {name: bool(getattr(*place)) for name, place in self._switches.items()}
        self.changes: dict[str, bool] = {}

    def update(self, modes: dict[str, bool]) -> None:
        """`modes` are the modules' own, if validation has changed them for now."""
        if getattr(self._module, "_param_requires_grad_state", None):
            return  # `toggle_optimizer` is in force
        now = {name: bool(getattr(*place)) for name, place in self._switches.items()}
        now |= {f"{without_wrappers(name)}:training": mode for name, mode in modes.items()}
        # A module that has left training mode may have done so only for a moment.
        self.changes = {
            name: value
            for name, value in now.items()
            if value != self._at_start.get(name, value) and (value or not name.endswith(":training"))
        }

    def restore(self, changes: dict[str, bool]) -> None:
        self.changes = changes
        for name in changes.keys() & self._switches.keys():
            setattr(*self._switches[name], changes[name])


def _switches_in(root: nn.Module) -> dict[str, tuple[Any, str]]:
    places: list[tuple[str, Any, str]] = [(name, each, "requires_grad") for name, each in root.named_parameters()]
    for name, module in root.named_modules():
        places += [(name, module, each) for each in ("training", "track_running_stats") if each in vars(module)]
    return {f"{without_wrappers(name)}:{attribute}": (owner, attribute) for name, owner, attribute in places}
