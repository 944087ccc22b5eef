"""One task's steps and frames as tensors, and the batches that a policy's network takes from them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from data_cards.base.errors import PrefkitError
from data_cards.format.facts import Facts
from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from trainer.core.devices import Batch, Draw, Loss, data_device
from trainer.core.inputs import AnyFrames, Frames, held_frames
from trainer.core.loop import Phase, seeded
from trainer.core.networks import FRAME_CHUNK, IGNORED, TARGETS, Strays, unit_free_scaling
from trainer.core.steps import Steps, held_bytes, joined, one_hot_actions
from trainer.policies.actors import CODES, Actor, Encoder, PolicySpec

SMALLEST_STD = 0.01
_SPREAD = 0.5
"""About that of actions that range over ±1, for which α and the learning rates were chosen."""
_BLOCK = 16_384
_FRAME_RATE = 20


@dataclass(frozen=True)
class Sight:
    """The input ``name`` of each step. Only that of ``rows`` is read, and stands for the steps up to the next."""

    name: str
    values: AnyFrames
    rows: Tensor
    latest: Tensor
    """(N,) for each step, its place in ``rows``."""

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.values[self.rows[self.latest[rows]]]

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self[self.rows[:1]].nbytes

    def to(self, place: torch.device) -> Self:
        values = held_frames(self.values, self.rows, place)
        return replace(self, values=values, rows=self.rows.to(place), latest=self.latest.to(place))


class Experience:
    """The steps of one task's episodes, with actions and their densities in the units that are learned.

    A stored action is ``origin + unit × a``, where a is what the network learns. Those are the data's own units; or
    where these could be any or are positions, units in which each column has the same spread; or those of the data
    ``trained`` on.
    """

    origin: Tensor
    unit: Tensor
    sight: Sight
    """Only a policy that sees pixels has one."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        device: torch.device,
        facts: Facts | None = None,
        *,
        unit_free: bool = False,
        trained: Self | None = None,
        columns: Sequence[int] | None = None,
    ) -> None:
        episodes = [unsquashed(episode, facts) for episode in episodes] if facts else episodes
        self.steps, self.device, self.unit_free = Steps(episodes, device), device, unit_free
        self.clipped: dict[str, int] = {}
        """How many stray values each of the columns that were read had."""
        self._columns = slice(None) if columns is None else list(columns)
        self.observed = self.steps.column("observations", lambda episode: episode.observations[:, self._columns])
        self.states = self.observed
        """What a reward or a critic sees: the ``columns`` that are read, and then the codes of any frames."""
        self.inputs: dict[str, Tensor | Sight] = {"state": self.observed}
        self.rows = torch.arange(len(self.states), device=device)
        self.bounds = torch.tensor([0, *(rows.stop for rows in self.steps.rows.values())], device=device)
        """The first row of each episode, and then the number of rows."""
        if choices := facts and facts.action_sizes:
            samples = self.steps.column("actions", lambda e: one_hot_actions(torch.tensor(e.actions), choices).numpy())
        else:
            samples = self.steps.column("actions", lambda e: e.actions if e.raw_actions is None else e.raw_actions)
        rescaled = (unit_free or bool(facts and facts.absolute_actions)) and not choices
        self.origin, self.unit = (trained.origin, trained.unit) if trained else _units(samples, rescaled)
        self.actions = samples if choices else self.learned(self.steps.column("actions"))
        self.samples = samples if choices else self.learned(samples)
        """The actions before clipping, where known. Likelihoods are of these, as the stored log-probs are."""
        self.stored_unit = self.unit * (self.unit < IGNORED)
        """``unit``, with 0 for a column that never varied, and so is always given as it was."""

    def add_sight(self, sight: Sight) -> None:
        """Give networks the frames too. ``states`` gets room for their codes, which :meth:`encode` fills."""
        self.sight = self.inputs[sight.name] = sight
        self.states = joined((pad(block, (0, CODES)) for block in self.states.split(_BLOCK)), len(self.rows))

    @torch.no_grad()
    def encode(self, encoder: Encoder, *, for_actors: bool) -> None:
        """Fill in the codes. With ``for_actors``, networks get them in place of the frames from now on."""
        name, rows = self.sight.name, self.sight.rows
        blocks = (self.sight[block].to(encoder.usual.device) for block in rows.split(FRAME_CHUNK))
        codes = joined((encoder.eval()({name: each}).to(rows.device) for each in blocks), len(rows))
        self.states[:, -CODES:] = codes[self.sight.latest]
        if for_actors:
            self.inputs = {"state": self.observed, "codes": self.states[:, -CODES:]}
            del self.sight  # Its frames are most of a run's memory.

    def has(self, column: str) -> bool:
        return all(getattr(episode, column) is not None for episode in self.steps.episodes)

    def learned(self, actions: Tensor) -> Tensor:
        """Stored actions (N, A), in the units that are learned."""
        blocks = self.tamed(actions, "actions").split(_BLOCK)
        return joined(((block - self.origin) / self.unit for block in blocks), len(actions))

    def log_probs(self) -> Tensor:
        """(N,). A density changes with the units of what it is a density of."""
        stored = self.tamed(self.steps.column("log_probs"), "log_probs")
        return stored + torch.where(self.unit < IGNORED, self.unit, 1).log().sum()

    def tamed(self, values: Tensor, name: str, strays: Strays = TARGETS) -> Tensor:
        """Without stray values, which a simulator never stores."""
        if not self.unit_free:
            return values
        tamed = values.new_tensor(strays.clip(values.cpu().numpy()))
        self.clipped[name] = max(self.clipped.get(name, 0), int((tamed != values).sum()))
        return tamed

    def state_actions(self, rows: Tensor) -> Tensor:
        """(..., D + A) what a reward or a critic reads at ``rows``."""
        return torch.cat([self.states[rows], self.actions[rows]], dim=-1)

    def terminal_rows(self) -> Tensor:
        """The last row of each episode that terminated."""
        return self.bounds[1:][[n for n, episode in enumerate(self.steps.episodes) if episode.terminated]] - 1

    def next_states(self) -> Callable[[Tensor], Tensor]:
        """What gives the states (..., D) after rows (...). Where no final one was stored, the last stands in."""
        last = np.array([episode.observations[-1, self._columns] for episode in self.steps.episodes], np.float32)
        if not np.isfinite(last).all():
            raise PrefkitError("An episode's final observation holds NaN or infinity. Run pref-gen validate.")
        stops = self.bounds[1:]
        finals = torch.cat([self.states.new_tensor(last), self.states[stops - 1, last.shape[1] :]], -1)

        def following(rows: Tensor) -> Tensor:
            episodes = torch.bucketize(rows, stops, right=True)
            is_last = rows + 1 == stops[episodes]
            return torch.where(is_last[..., None], finals[episodes], self.states[rows + ~is_last])

        return following

    def window(self, rows: Tensor, first: int, count: int) -> Tensor:
        """(B, count) the rows from ``first`` steps after each of ``rows``, held within its episode."""
        if count == 1:
            return rows[:, None]
        after = torch.bucketize(rows.contiguous(), self.bounds, right=True)[:, None]
        shifted = rows[:, None] + torch.arange(first, first + count, device=self.device)
        return shifted.clamp(self.bounds[after - 1], self.bounds[after] - 1)

    def over_chunks(self, values: Tensor, actor: Actor) -> Tensor:
        """(N,) the mean of ``values`` (N,) over the steps that ``actor`` plans from each row."""
        return joined((values[self.window(b, 0, actor.chunk)].mean(-1) for b in self.rows.split(_BLOCK)), len(values))

    def batch(self, actor: Actor, rows: Tensor) -> Batch:
        """Each of the inputs, and then the samples, that ``actor`` takes at ``rows`` (B,)."""
        past, ahead = self.window(rows, 1 - actor.history, actor.history), self.window(rows, 0, actor.chunk)
        return *(column[past] for column in self.inputs.values()), self.samples[ahead]

    def phase(self, name: str, actor: Actor, draw: Draw, loss: Loss, steps: int, rate: float) -> Phase:
        """``draw`` gives rows and whatever else. ``loss`` gets the inputs and samples of those rows, and the rest."""

        def batch() -> Batch:
            rows, *rest = draw()
            return *self.batch(actor, rows.flatten()), *rest

        return Phase(name, actor, batch, partial(self._named, loss), steps, rate, calls_plugin=bool(actor.spec.network))

    def cloning(self, name: str, actor: Actor, draw_rows: Callable[[], Tensor], steps: int, rate: float) -> Phase:
        return self.phase(name, actor, lambda: (draw_rows(),), lambda *batch: actor.loss(*batch).mean(), steps, rate)

    @torch.no_grad()
    def each_step(self, actor: Actor, compute: Loss, rows: Tensor | None = None) -> Tensor:
        """``compute`` of the inputs and samples at any number of ``rows``, or at all, with ``actor`` in eval mode."""
        rows, device = self.rows if rows is None else rows, next(actor.eval().parameters()).device
        size = _BLOCK if self.inputs.keys() <= {"state", "codes"} and not actor.spec.network else FRAME_CHUNK
        batches = ([each.to(device) for each in self.batch(actor, block)] for block in rows.split(size))
        with seeded(0, device) if actor.spec.network else nullcontext():  # Networks that sample get the same noise.
            return joined((self._named(compute, *batch).to(self.device) for batch in batches), len(rows))

    def log_probs_of(self, actor: Actor, stds: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.each_step(actor, lambda inputs, samples: actor.log_prob(inputs, samples, stds.to(samples)), rows)

    def mean_actions(self, actor: Actor, rows: Tensor | None = None) -> Tensor:
        """(B, A) the first of each chunk. Discrete ones are probabilities."""
        return self.each_step(actor, lambda inputs, _: actor.expected(actor.act(inputs))[:, 0], rows)

    def stds_around(self, actor: Actor, rows: Tensor | None = None) -> Tensor:
        """(A,) the spread of the samples around the actions of ``actor``."""
        squares = self.each_step(actor, lambda inputs, samples: (samples - actor.act(inputs))[:, 0].square(), rows)
        return squares.mean(0).sqrt().clamp(min=SMALLEST_STD)

    def _named(self, compute: Loss, *batch: Tensor) -> Tensor:
        return compute(dict(zip(self.inputs, batch, strict=False)), *batch[len(self.inputs) :])


def read_experience(
    dataset: Dataset,
    split: str,
    episodes: Sequence[Episode],
    spec: PolicySpec,
    device: torch.device,
    trained: Experience | None = None,
) -> Experience:
    """What a policy sees of ``episodes``: on ``device`` if it fits there, or beside the data ``trained`` on."""
    facts, columns = dataset.manifest.facts, spec.observation_columns
    sight = _read_sight(dataset, split, episodes, spec, device) if spec.sees_frames else None
    place = trained.device if trained else data_device(device, held_bytes(episodes) + (sight.nbytes if sight else 0))
    experience = Experience(episodes, place, facts, unit_free=spec.unit_free, trained=trained, columns=columns)
    if sight:
        experience.add_sight(sight.to(place))
    return experience


def _read_sight(
    dataset: Dataset, split: str, episodes: Sequence[Episode], spec: PolicySpec, device: torch.device
) -> Sight:
    """On the host. ``device`` runs any pretrained encoder."""
    # Within a chunk, and a twentieth of a second, a frame stands for those after it. Another network may look back.
    stride = 1 if spec.network else min(spec.chunk, max(int((dataset.manifest.facts.fps or 0) / _FRAME_RATE), 1))
    steps = Steps(episodes, torch.device("cpu"))
    read = torch.cat([torch.arange(len(episode)) % stride == 0 for episode in episodes])
    rows = read.nonzero()[:, 0], read.cumsum(0) - 1
    if spec.layout:
        return Sight("frames", Frames(dataset, split, steps, spec.layout), *rows)
    cameras = spec.stored_features(dataset, split, steps, device)
    return Sight("features", steps.column("features", lambda e: np.hstack([each(e) for each in cameras])), *rows)


def even_rows(rows: Tensor, count: int) -> Callable[[], Tensor]:
    """What draws ``count`` of ``rows``, all with the same chance."""
    return lambda: rows[torch.randint(len(rows), (count,), device=rows.device)]


def weighted_rows(weights: Tensor, count: int) -> Callable[[], Tensor]:
    """What draws ``count`` rows, each in proportion to its entry of ``weights`` (N,)."""
    ends = (weights.double() / weights.double().sum()).cumsum(0)[:-1]
    return lambda: torch.searchsorted(ends, torch.rand(count, dtype=ends.dtype, device=ends.device))


def _units(samples: Tensor, unit_free: bool) -> tuple[Tensor, Tensor]:
    if not unit_free:
        return torch.zeros_like(samples[0]), torch.ones_like(samples[0])
    means, spreads = unit_free_scaling(samples.cpu().numpy(), TARGETS)
    return samples.new_tensor(means), samples.new_tensor(np.minimum(spreads.astype(np.float64) / _SPREAD, IGNORED))


def unsquashed(episode: Episode, facts: Facts) -> Episode:
    """With the density of the stored action itself, where that of tanh(``raw_actions``) was stored.

    The Gaussian before tanh is dropped: it is not in the space in which a policy is learned.
    """
    if facts.distribution_of(episode.policy) != "squashed":
        return episode
    space, log_probs = facts.action_space, episode.log_probs
    if log_probs is not None and space and space.low and space.high:
        halves = [1 if a is None or b is None else (b - a) / 2 for a, b in zip(space.low, space.high, strict=True)]
        log_probs = log_probs - np.log([half or 1 for half in halves]).sum(dtype=np.float32)
    return replace(episode, raw_actions=None, policy_means=None, policy_stds=None, log_probs=log_probs)
