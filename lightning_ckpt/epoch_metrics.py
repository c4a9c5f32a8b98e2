"""What has been logged so far. Plateau schedulers and early stopping read it at the end of the epoch."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from sharded_ckpt.integration.state import map_leaves

_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")


def latest_values(trainer: Any) -> dict[str, Any]:
    """Not `callback_metrics`, which may compute them with a collective."""
    values = trainer._logger_connector._callback_metrics
    return {name: _plain(each) for name, each in values.items() if isinstance(each, torch.Tensor) and each.numel() == 1}


def restore_values(trainer: Any, stored: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics |= {name: _tensor(each, device) for name, each in stored.items()}


def running_totals(trainer: Any) -> dict[str, Any]:
    """Of what is logged with `on_epoch`."""
    totals = {}
    for key, result in trainer.fit_loop.epoch_loop._results.valid_items():
        metric = result if result.is_tensor else result.value
        states = {name: getattr(metric, name) for name in metric._defaults}
        if result.meta.on_epoch and states:
            arguments = {name: getattr(result.meta, name) for name in _ARGUMENTS}
            arguments |= {"reduce_fx": result.meta.reduce_fx.__name__, "sync_dist": result.meta.sync.should}
            totals[key] = {"arguments": arguments, "states": {name: _plain(each) for name, each in states.items()}}
    return totals


class RestoredTotals:
    """Each is put in as the script first logs that name, since Lightning insists on the same arguments every time."""

    def __init__(self, trainer: Any, stored: dict[str, Any]) -> None:
        self._trainer, self._results, self.waiting = trainer, trainer.fit_loop.epoch_loop._results, dict(stored)
        self._objects: dict[str, Any] = {}
        for key, each in stored.items():
            if attribute := each["arguments"]["metric_attribute"]:
                with suppress(AttributeError):
                    self._objects[key] = self._fill(trainer.lightning_module.get_submodule(attribute), each)
        if stored:
            self._results.update_metrics = self._update

    def _update(self, key: str, *args: Any, **kwargs: Any) -> None:
        if (stored := self.waiting.pop(key, None)) is not None and self._results[key].is_tensor:
            self._fill(self._results[key], stored)
        type(self._results).update_metrics(self._results, key, *args, **kwargs)

    @contextmanager
    def at_epoch_end(self) -> Iterator[None]:
        """Those that no batch has logged since are logged by us, for this once."""
        self.close()
        unlogged = {
            key: each for key, each in self.waiting.items() if key in self._objects or "value" in each["states"]
        }
        self.waiting, strategy = {}, self._trainer.strategy
        for key, each in unlogged.items():
            value = self._objects.get(key, torch.zeros((), device=strategy.root_device))
            self._results.log(value=value, sync_dist_fn=strategy.reduce, batch_size=1, **each["arguments"])
            if key not in self._objects:
                self._fill(self._results[key], each)
        try:
            yield
        finally:
            for key in unlogged:
                self._results.pop(key, None)

    def close(self) -> None:
        vars(self._results).pop("update_metrics", None)

    def _fill(self, metric: Any, stored: dict[str, Any]) -> Any:
        for name in stored["states"].keys() & metric._defaults.keys():
            stays_on_cpu = metric.compute_on_cpu and isinstance(metric._defaults[name], list)
            device = "cpu" if stays_on_cpu else self._trainer.strategy.root_device
            setattr(metric, name, _tensor(stored["states"][name], device))
        metric._update_count = max(1, metric._update_count)
        return metric


def _plain(state: torch.Tensor | list[Any]) -> tuple[str, Any] | bytes:
    """Plain values stay each rank's own. A metric such as AUROC keeps a list, with a tensor for each batch."""
    if isinstance(state, torch.Tensor):
        return str(state.dtype).removeprefix("torch."), state.tolist()
    own = map_leaves(state, lambda leaf: leaf.detach().to("cpu", copy=True) if torch.is_tensor(leaf) else leaf)
    torch.save(own, file := io.BytesIO())
    return file.getvalue()


def _tensor(stored: tuple[str, Any] | bytes, device: torch.device | str) -> Any:
    if isinstance(stored, bytes):
        return torch.load(io.BytesIO(stored), map_location=device, weights_only=True)
    return torch.tensor(stored[1], dtype=getattr(torch, stored[0]), device=device)
