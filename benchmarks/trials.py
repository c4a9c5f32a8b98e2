"""One contender's turn at saving or loading a `State`, with the preparing and checking around it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from benchmarks.contenders import Contender
from benchmarks.places import Place
from benchmarks.states import State
from benchmarks.timing import Call


@contextmanager
def restoring(load: Callable[[str, State], object], path: str, state: State, version: int) -> Iterator[Call]:
    state.wipe()
    yield lambda: load(path, state)
    state.check(version, load.__qualname__)


@dataclass
class Entrant:
    contender: Contender
    place: Place
    version: int = 0  # of the state in its latest save

    @contextmanager
    def _fresh(self, state: State) -> Iterator[str]:
        state.change()
        self.version = state.version
        with self.place.fresh() as path:
            yield path

    @contextmanager
    def saving(self, state: State) -> Iterator[Call]:
        with self._fresh(state) as path:
            yield lambda: self.contender.save(path, state)

    def loading(self, state: State, prepare: Callable[[str], None] | None = None) -> AbstractContextManager[Call]:
        if prepare:
            prepare(self.place.latest)
        return restoring(self.contender.load, self.place.latest, state, self.version)
