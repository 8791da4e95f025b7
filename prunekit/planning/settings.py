"""`Settings` checks the options that `Pruner` documents, fills in their defaults, and saves them in a state dict."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from ..errors import PruneError, closest, positive_integer
from ..scoring.criteria.criterion import CRITERIA, Criterion, score_with_callable
from ..scoring.criteria.torch_pruning import is_importance, score_with_importance
from ..scoring.gradients import Statistic
from ..scoring.recent_inputs import FOR_BLOCKS, FOR_REFINEMENT, InputLimit
from .keep import describe_keep, read_keep
from .targets.cost import TARGETS, Target
from .targets.counts import Channels
from .targets.latency import Latency

DEFAULT_ROUNDS = 2
_SWITCHES = ("blocks", "fit_config")  # they change the analysis, and are saved only when they are on


@dataclass
class Settings:
    keep: Any  # as the user gave it; then the first budget, or None
    rounds: int | None
    units: int | None
    score: str | Callable[..., Any]
    allocation: str
    round_to: int | None
    min_channels: float | Mapping[str, float]
    window: int
    repair: bool | None
    blocks: bool = False
    fit_config: bool = False
    refine: int | None = None
    further: Sequence[Target] = ()  # the budgets beside `keep`

    def __post_init__(self) -> None:
        if self.keep is not None:
            self.keep, *further = read_keep(self.keep)
            self.further = (*further, *self.further)
        for name in ("rounds", "units", "round_to"):
            if getattr(self, name) is not None:
                setattr(self, name, positive_integer(name, getattr(self, name)))
        self.window = positive_integer("window", self.window)
        if isinstance(self.min_channels, Mapping):
            floors = self.min_channels.items()
            self.min_channels = {name: _floor(f"min_channels[{name!r}]", floor) for name, floor in floors}
        else:
            self.min_channels = _floor("min_channels", self.min_channels)
        if not callable(self.score) and self.score not in list(CRITERIA):
            raise PruneError(
                f"Unknown score {self.score!r}. {closest(str(self.score), CRITERIA)} A callable works too."
            )
        if isinstance(self.score, type) and is_importance(self.score):
            raise PruneError(f"score is a class. Pass an instance of it: {self.score.__name__}().")
        if self.allocation not in ("global", "uniform"):
            raise PruneError(f"Unknown allocation {self.allocation!r}. Choose 'global' or 'uniform'.")
        if self.repair is not None and not isinstance(self.repair, bool):
            raise PruneError(
                f"repair must be True (full), False (none) or None (as far as is cheap), not {self.repair!r}."
            )
        if not isinstance(self.blocks, bool):
            raise PruneError(f"blocks must be True or False, not {self.blocks!r}. Protect single blocks with `ignore`.")
        if self.blocks and self.allocation == "uniform":
            raise PruneError("blocks=True weighs blocks against channels, so it needs allocation='global'.")
        if not isinstance(self.fit_config, bool):
            raise PruneError(f"fit_config must be True or False, not {self.fit_config!r}.")
        if self.fit_config and (self.keep is None or self.units):
            raise PruneError("fit_config=True narrows all layers at once, so it needs `keep`, and takes no `units`.")
        self.refine = checked_refine(self.refine, self.repair is not False)
        if self.refine is not None and self.keep is None:
            raise PruneError("refine follows the prune that reaches `keep`. Pass keep=pk.Macs(0.5) too.")

        if self.keep is None and self.rounds is not None:
            raise PruneError("rounds counts the prunes that reach `keep`. Pass keep=pk.Macs(0.5) too, or leave it out.")
        if self.keep is None:
            self.units = self.units or 1
        self.rounds = None if self.units else self.rounds or (DEFAULT_ROUNDS if self.refine is None else 1)
        self.round_to = self.round_to or (1 if self.units else None)

    @property
    def criterion(self) -> Criterion:
        if not callable(self.score):
            return CRITERIA[self.score]
        return Criterion(
            partial(score_with_importance if is_importance(type(self.score)) else score_with_callable, self.score)
        )

    @property
    def statistic(self) -> Statistic | None:
        """What the hooks sum up. A full repair needs one too, to tell which backward passes were finite."""
        return self.criterion.statistic or (Statistic(torch.square) if self.repair else None)

    @property
    def input_limit(self) -> InputLimit | None:
        """How many of the model's recent inputs to keep for reconstruction, if any."""
        if self.refine is not None:
            return FOR_REFINEMENT
        return FOR_BLOCKS if self.blocks and self.repair is not False else None

    @property
    def targets(self) -> list[Target]:
        return [self.keep, *self.further] if self.keep else []

    @property
    def shown_keep(self) -> str | None:
        return self.keep and describe_keep(self.targets)

    @property
    def measure(self) -> str:
        return (self.keep or Channels).measure

    def plain(self) -> dict[str, Any]:
        """Give the settings as numbers and strings, for a state dict."""
        targets: list[Any] = [{"measure": each.measure, **asdict(each)} for each in self.targets]
        keep, *further = targets or [None]
        used = {name: value for name, value in vars(self).items() if name not in (*_SWITCHES, "further") or value}
        if self.refine is None:
            used.pop("refine", None)
        used |= {"further": further} if further else {}
        return used | {"keep": keep, "score": None if callable(self.score) else self.score}

    def adopt(self, plain: Mapping[str, Any]) -> "Settings":
        """Rebuild saved settings. A callable `score` cannot be saved, so the present one takes its place."""
        if plain["score"] is None and not callable(self.score):
            raise PruneError("The saved pruner scored with a callable. Pass it again as `score`.")
        for name in _SWITCHES:
            if plain.get(name, False) != getattr(self, name):
                raise PruneError(f"The saved pruner had {name}={not getattr(self, name)}. Pass that to this one too.")
        saved = map(dict, filter(None, [plain["keep"], *plain.get("further", ())]))
        targets: list[Any] = [TARGETS[target.pop("measure")](**target) for target in saved]
        keep, *further = targets or [None]
        if isinstance(keep, Latency) and isinstance(self.keep, Latency) and keep.runtime != self.keep.runtime:
            raise PruneError(f"The saved pruner had keep={keep}, which is measured at construction. Pass it again.")
        return Settings(**{**plain, "keep": keep, "further": further, "score": plain["score"] or self.score})


def checked_refine(refine: Any, repairs: bool) -> int | None:
    if refine is not None and (isinstance(refine, bool) or not isinstance(refine, Integral) or int(refine) < 0):
        raise PruneError(f"refine must be a number of steps, or 0 for the fit alone, not {refine!r}.")
    if refine is not None and not repairs:
        raise PruneError("refine needs the full repair. Leave out either it or `repair`.")
    return None if refine is None else int(refine)


def _floor(name: str, value: Any) -> float:
    """An int counts channels, and a float is a share of the group's dense width."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise PruneError(f"{name} must be a whole number of at least 1, or a share below 1, not {value!r}.")


def read_options(pruner: type, options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Check a pruner's options without constructing it. Return its settings, and the others with their defaults."""
    parameters = inspect.signature(pruner).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    for name in options:
        if name not in defaults:
            raise PruneError(f"Unknown option {name!r}. {closest(name, defaults)}")
    others = defaults | dict(options)
    return Settings(**{each.name: others.pop(each.name) for each in fields(Settings) if each.name in others}), others
