"""Takes a stage's plan forward as its parts end. Each plan that a plan yields is a lane."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from reasonscope.precompute.runtime.folder import Saved, Working
from reasonscope.precompute.runtime.stage import Part, Plan

Place = tuple[int, ...]  # in planned order, whichever lane is the faster
Finder = Callable[[Part], tuple[str, Saved | None]]  # a part's key, and what is on disk under it


@dataclass(eq=False)
class _Lane:
    plan: Plan
    parent: "_Lane | None"
    place: Place
    owner: int  # of its rows in the working tables
    view: set[int]  # the owners whose rows it sees
    planned: int = 0
    # The current round:
    keys: list[str] = field(default_factory=list)
    lanes: list["_Lane"] = field(default_factory=list)
    unfinished: int = 0


class Lanes:
    """One stage's parts: those that are saved, and those that its lanes wait for."""

    def __init__(self, plan: Plan, tables: Working, view: Iterable[int], find: Finder) -> None:
        self._tables, self._find = tables, find
        self._places: dict[str, Place] = {}  # by key
        self._saved: dict[str, Saved] = {}
        self._pending: dict[Part, tuple[str, _Lane]] = {}
        self._new: dict[_Lane, list[Part]] = {}
        self._root = self._lane(plan, None, (), view)

    @property
    def done(self) -> bool:
        return not self._root.unfinished

    @property
    def view(self) -> set[int]:
        return self._root.view

    @property
    def saved(self) -> list[Saved]:
        return [self._saved[key] for key in sorted(self._saved, key=self._places.__getitem__)]

    def begin(self) -> None:
        """Plan up to the first rounds that have work in them."""
        self._advance(self._root)

    def take(self) -> list[list[Part]]:
        """The parts that have become due since the last call, lane by lane."""
        new, self._new = self._new, {}
        return list(new.values())

    def key(self, part: Part) -> str:
        return self._pending[part][0]

    def finish(self, part: Part, saved: Saved) -> None:
        """Its lane goes on if this ends a round, and so does the lane above one that ends."""
        lane: _Lane | None
        key, lane = self._pending.pop(part)
        self._saved[key] = saved
        while lane:
            lane.unfinished -= 1
            self._advance(lane)
            lane = None if lane.unfinished else lane.parent

    def _lane(self, plan: Plan, parent: _Lane | None, place: Place, view: Iterable[int]) -> _Lane:
        owner = self._tables.new_owner()
        return _Lane(plan, parent, place, owner, {*view, owner})

    def _advance(self, lane: _Lane) -> None:
        while not lane.unfinished:
            self._tables.add(lane.owner, [self._saved[key] for key in lane.keys])
            lane.view.update(*(each.view for each in lane.lanes))
            lane.keys, lane.lanes = [], []
            self._tables.show(lane.view)
            if (entries := next(lane.plan, None)) is None:
                return
            for entry in entries:
                place, lane.planned = (*lane.place, lane.planned), lane.planned + 1
                if isinstance(entry, Part):
                    self._plan_part(entry, lane, place)
                else:
                    lane.lanes.append(inner := self._lane(entry, lane, place, lane.view))
                    self._advance(inner)
                    lane.unfinished += bool(inner.unfinished)

    def _plan_part(self, part: Part, lane: _Lane, place: Place) -> None:
        key, saved = self._find(part)
        if key in self._places:
            return
        self._places[key] = place
        lane.keys.append(key)
        if saved:
            self._saved[key] = saved
        if saved is None or saved.unfinished:
            self._pending[part] = key, lane
            self._new.setdefault(lane, []).append(part)
            lane.unfinished += 1
