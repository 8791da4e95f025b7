"""One progress bar for a call that has several stages, with an estimate of the time that is left."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

from tqdm import tqdm

_T = TypeVar("_T")
_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


class Progress:
    """`work` estimates each stage's time, in any one unit. The bar appears once the call has taken a few seconds."""

    def __init__(self, work: Mapping[str, float]) -> None:
        self._work, self._total = dict(work), sum(work.values())
        self._bar = tqdm(total=self._total, leave=False, delay=3, mininterval=1, smoothing=0, bar_format=_FORMAT)

    def expect(self, stage: str, work: float) -> None:
        """Correct the estimate of a stage that has not begun."""
        self.add(work - self._work.get(stage, 0))
        self._work[stage] = work

    def add(self, work: float) -> None:
        """Allow for a stage that runs more often than was planned."""
        self._bar.total = self._total = self._total + work

    def again(self, stage: str) -> None:
        self.add(self._work[stage])

    def over(self, stage: str, items: Collection[_T], share: float = 1) -> Iterator[_T]:
        """Yield the items, which make up this share of a stage in equal parts."""
        self._bar.set_description(stage, refresh=False)
        for item in items:
            yield item
            self._bar.update(min(share * self._work.get(stage, 0) / len(items), self._total - self._bar.n))

    def close(self) -> None:
        self._bar.close()
