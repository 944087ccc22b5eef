"""All that is trained for one task. Every offline method starts it by cloning."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainer.core.loop import BLOCK, Phase
from trainer.core.steps import PairSampler
from trainer.policies.actors import Actor, Encoder, Inputs, MLPActor, PolicySpec, UserActor, built, new_decoder
from trainer.policies.experience import SMALLEST_STD, Experience, even_rows

NOMINAL_STD = 0.3
"""α and β were chosen for Gaussians of this spread. A categorical policy's log-probs and moves are scaled to match."""
CLONING_BATCH = 256
_CLONING_RATE = 3e-3
_FRAME_BATCH, _FRAME_SAMPLE, _ENCODER_RATE = 64, 512, 2e-3


class Learner(nn.Module):
    """A method adds its own networks as submodules, so that they are moved to the device and checkpointed."""

    pairs: PairSampler
    """A learner that is given a reward has none."""
    preference: list[list[int]]
    """For each aspect of ``--prefer`` and each pair: 1 if the winner is as it asks, -1 if the loser is, or else 0."""
    relevance: float | None = None
    """The mean weight of a step, once a method that discounts some has begun."""
    verdict: dict[str, Any] | None = None
    """Whether its labels beat chance, once a method has cross-validated a model of its own."""

    def __init__(
        self,
        task: str,
        spec: PolicySpec,
        experience: Experience,
        *,
        selects: bool = False,
        frozen: bool = True,
        network: Any = None,
        clones: bool = True,
    ) -> None:
        super().__init__()
        self.task, self.spec, self.experience = task, spec.of(task), experience
        self._network, self._clones = (lambda: built(network, self.spec)), clones
        self.clone = self.new_actor()
        """Plain cloning: the baseline, and where ``actor`` starts."""
        self.actor = self.new_actor()
        """What the method ends with where no rollouts choose: its cautious default."""
        self.selects = selects
        """Whether rollouts will choose among the candidates. If not, a method trains ``actor`` alone."""
        self.candidates = {"the trained policy": self.actor}
        """By the name that a run prints. Of equally good ones, the first is chosen."""
        self._from_clone = [self.copier("started", self.clone, self.actor)]
        if self.spec.sees_frames:
            self.seer = MLPActor(self.spec).to(experience.device)
            """It trains the encoder, through which rewards and critics see whatever the policy's network is."""
            self.seer.fit_scales({"state": experience.observed})
            self.decoder = new_decoder(self.spec)
            self._from_seer = self.copier("sighted", self.seer, self.clone)
        self.frozen = frozen and not spec.network
        """Whether the policy keeps the seer's encoder as it is."""

    def phases(self, cloning_steps: int, own: Iterable[Phase], encoder_steps: int = 0) -> Iterator[Phase]:
        """The encoder of any frames and cloning, which runs may share, and then a method's ``own`` phases."""
        identity = encoder_steps, self.spec.model_dump_json(exclude={"tasks", "other_tasks"})
        if self.spec.sees_frames:
            yield replace(self._encoder_phase(encoder_steps), identity=identity)
            self.encode(self.experience)
            if not self.spec.network:
                self._from_seer()
        cloning = self.cloning("cloning", self.clone, self.experience.rows, cloning_steps)
        yield cloning if self.spec.network else replace(cloning, identity=(*identity, self.frozen, cloning_steps))
        for start in self._from_clone:
            start()
        yield from own

    def encode(self, experience: Experience) -> None:
        """Give ``experience`` the codes of its frames, once the encoder is trained."""
        if self.spec.sees_frames:
            experience.encode(cast(Encoder, self.seer.encoder), for_actors=self.frozen)

    def _encoder_phase(self, steps: int) -> Phase:
        """Cloning alone would teach the encoder only what the data's actions depend on. So it also redraws frames."""
        seer, encoder, rows = self.seer, cast(Encoder, self.seer.encoder), self.experience.sight.rows
        encoder.fit(self.experience.sight[rows[torch.linspace(0, len(rows) - 1, _FRAME_SAMPLE).long()]].float())
        draw_rows = even_rows(rows, _FRAME_BATCH)

        def loss(inputs: Inputs, samples: Tensor) -> Tensor:
            coded = {"state": inputs["state"], "codes": encoder(inputs)}
            redrawn = self.decoder(seer.standardize(torch.cat(list(coded.values()), -1)))
            error = (redrawn - encoder.outline(inputs)).square().mean()
            return seer.loss(coded, samples).mean() / samples.shape[-1] + error

        phase = self.experience.phase(f"{self.task} encoder", seer, lambda: (draw_rows(),), loss, steps, _ENCODER_RATE)
        return replace(phase, module=nn.ModuleList([seer, self.decoder]))

    def branch(self, name: str) -> Actor:
        """A further candidate to train, which starts from the clone as ``actor`` does."""
        actor, start = self._candidate(name, self.clone)
        self._from_clone.append(start)
        return actor

    def stopping(self, own: Iterable[Phase], name: str, steps: int, shares: Iterable[float]) -> Iterator[Phase]:
        """``own``. A phase whose name starts with ``name`` leaves candidates at those ``shares`` of its ``steps``."""
        places = sorted({BLOCK * round(share * steps / BLOCK) for share in shares if self.selects})
        stops: dict[nn.Module, dict[int, Callable[[], None]]] = {
            actor: {step: self._candidate(f"{whole} at step {step}", actor)[1] for step in places if 0 < step < steps}
            for whole, actor in list(self.candidates.items())
        }

        def with_stops(phase: Phase) -> Phase:
            trained = [stops[module] for module in phase.module.modules() if module in stops]
            return replace(phase, stops=trained[0]) if trained and phase.name.startswith(name) else phase

        return map(with_stops, own)

    def _candidate(self, name: str, source: Actor) -> tuple[Actor, Callable[[], None]]:
        """Its place in the checkpoint is made now. Being a copy, it draws no random numbers."""
        key = f"candidate_{len(self.candidates)}"
        self.candidates[name] = candidate = copy.deepcopy(source)
        self.add_module(key, candidate)
        return candidate, self.copier(f"has_{key}", source, candidate)

    def new_actor(self) -> Actor:
        spec = self.spec
        actor = UserActor(spec, self._network(), trained=not self._clones) if spec.network else MLPActor(spec)
        if isinstance(actor, UserActor):
            actor.learn_in(self.experience.origin, self.experience.unit)
        actor.to(self.experience.device)
        if self._clones:  # A trained network has its scales.
            actor.fit_scales({"state": self.experience.observed})
        return actor

    def copier(self, flag: str, source: Actor, target: Actor) -> Callable[[], None]:
        """What gives ``target`` the weights of ``source``, once. In a resumed run, either may have moved on since."""
        self.register_buffer(flag, torch.tensor(False))

        def copy_weights() -> None:
            if not (done := self.get_buffer(flag)):
                target.load_state_dict(source.state_dict())
                done.fill_(True)

        return copy_weights

    def cloning(self, name: str, actor: Actor, rows: Tensor, steps: int) -> Phase:
        """Plain cloning of the steps ``rows``."""
        draw = even_rows(rows, CLONING_BATCH)
        return self.experience.cloning(f"{self.task} {name}", actor, draw, steps, _CLONING_RATE)

    def stds(self) -> Tensor:
        """(A,) the policy's standard deviations, in the units that are learned. Ask once the clone is fitted.

        They are the behaviour policies' own, where those were stored. Otherwise they are measured around the clone,
        and rescaled so that their Gaussian's samples would have the mean of the stored log-probs, if there are any.
        """
        experience = self.experience
        if self.spec.action_sizes:
            return torch.full_like(experience.samples[0], NOMINAL_STD)
        if experience.has("policy_stds"):
            stored = experience.tamed(experience.steps.column("policy_stds"), "policy_stds").double().mean(0).float()
            return torch.where(experience.stored_unit > 0, stored / experience.unit, SMALLEST_STD)
        stds = experience.stds_around(self.clone)
        if not experience.has("log_probs"):
            return stds
        mean_log_std = -experience.log_probs().mean() / len(stds) - math.log(2 * math.pi * math.e) / 2
        return stds * (mean_log_std - stds.log().mean()).exp()

    def stored_stds(self, stds: Tensor) -> list[float]:
        """``stds`` (A,) in the dataset's units. Discrete actions have none."""
        return [0] if self.spec.action_sizes else rounded(stds * self.experience.stored_unit)

    def export(self, actor: Actor) -> Actor:
        """A copy of ``actor`` on the CPU, which acts in the dataset's units."""
        actor = copy.deepcopy(actor).cpu()
        actor.set_units(self.experience.origin.cpu(), self.experience.stored_unit.cpu())
        return actor


def rounded(stds: Tensor) -> list[float]:
    return [float(f"{std:.6g}") for std in stds.cpu().tolist()]
