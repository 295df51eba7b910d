"""The Python state that a trace builds in, as it once was: to undo what tracing did, and to notice later changes."""

import operator
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from mpk.frontend.aten.reachable import Place, Reachable

ABSENT = object()


class Snapshot:
    def __init__(self, roots: Mapping[str, object], free: Container[tuple[int, Any]] = ()) -> None:
        """The places in `free`, each as its home's id and its key, may change."""
        self._found = found = Reachable(roots)
        places = [place for place in found.places if (id(place.home), place.key) not in free]
        self._values = [(place, _read(place)) for place in places]
        self._contents = [(path, x, dict(x) if isinstance(x, dict) else list(x)) for path, x in found.containers]
        self._keys = [(path, home, set(home)) for path, home in found.namespaces]
        self._arrays = [(path, array, array.copy()) for path, array in found.arrays]
        self._misses = [function.cache_info().misses for function in found.cached_functions]

        # A call checks all of this, so it is laid out for loops that stay in C.
        columns: dict[Callable[..., Any], tuple[list[Any], list[Any]]] = {}
        for place in places:
            read, home = _reader(place.home)
            homes, keys = columns.setdefault(read, ([], []))
            homes.append(home)
            keys.append(place.key)
        self._columns = [(read, homes, keys, repeat(ABSENT)) for read, (homes, keys) in columns.items()]
        self._filled = [container for _, container in found.containers if container]
        self._remember()

    def change(self) -> str | None:
        """The path of something that has changed, if anything has."""
        if (
            not any(self._empty)
            and list(map(len, self._sized)) == self._sizes
            and all(map(operator.is_, self._objects(), self._expected))
            and not (self._arrays and any(_differ(now, then) for _, now, then in self._arrays))
        ):
            return None
        for path, _ in self._changes(self._found.names):
            return path
        self._remember()  # the changes were harmless, such as an equal number
        return None

    def restore(self) -> list[str]:
        """Undoes every change, and gives their paths."""
        changes = list(self._changes(None))
        for _, undo in changes:
            undo()
        for function, misses in zip(self._found.cached_functions, self._misses, strict=True):
            if function.cache_info().misses != misses:
                function.cache_clear()
        return [path for path, _ in changes]

    def _remember(self) -> None:
        homes = [home for _, home in (*self._found.containers, *self._found.namespaces)]
        self._empty, self._sized = [home for home in homes if not home], [home for home in homes if home]
        self._sizes, self._expected = list(map(len, self._sized)), list(self._objects())

    def _objects(self) -> Iterator[object]:
        return chain(*[map(*column) for column in self._columns], *self._filled)

    def _changes(self, new_keys: Container[str] | None) -> Iterator[tuple[str, Callable[[], object]]]:
        """Each with what undoes it. Of new attributes, only `new_keys` count, if they are given."""
        for place, value in self._values:
            if not is_same(_read(place), value):
                yield place.path, partial(_write, place, value)
        for path, container, contents in self._contents:
            if len(container) != len(contents) or not all(map(is_same, container, contents)):
                yield path, partial(_refill, container, contents)
        for path, home, keys in self._keys:
            for key in home.keys() - keys:
                if new_keys is None or key in new_keys:
                    yield f"{path}.{key}".lstrip("."), partial(home.pop, key, None)
        for path, array, values in self._arrays:
            if _differ(array, values):
                yield path, partial(np.copyto, array, values)


def is_same(now: object, then: object) -> bool:
    """Whether a value is as it was. A number or a string may be an equal one, but -0.0 is not 0.0."""
    return now is then or (isinstance(then, int | float | str) and type(now) is type(then) and repr(now) == repr(then))


def _differ(array: Any, values: Any) -> bool:
    return bool(array.tobytes() != values.tobytes())


def _reader(home: Any) -> tuple[Callable[..., Any], Any]:
    if isinstance(home, type):  # getattr would run descriptors, and look in its bases
        return type(vars(home)).get, vars(home)
    return dict.get if isinstance(home, dict) else getattr, home


def _read(place: Place) -> Any:
    read, home = _reader(place.home)
    return read(home, place.key, ABSENT)


def _write(place: Place, value: object) -> None:
    _, home, key = place
    if value is ABSENT:
        (operator.delitem if isinstance(home, dict) else delattr)(home, key)
    else:
        (operator.setitem if isinstance(home, dict) else setattr)(home, key, value)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
