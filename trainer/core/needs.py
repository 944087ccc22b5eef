"""What a method needs of a dataset."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    labels: tuple[str, ...] = ()
    """Label sets, of which the first that is there is trained on. Empty where no preferences are read."""
    labels_named: bool = False
    """Whether the user named the set. If not, another than the usual ones may be meant."""
    reasons: bool = False
    videos: bool = False
    rewards: bool = False
    log_probs: bool = False
    control: bool = False
    """Whether a policy is fitted, which takes states and actions."""

    def __str__(self) -> str:
        wanted = {"reasons": self.reasons, "videos": self.videos, "rewards": self.rewards, "log-probs": self.log_probs}
        names = [f"the label set {name!r}" if self.labels_named else "labels" for name in self.labels[-1:]]
        names += [name for name in wanted if wanted[name]]
        return " and ".join(names) or "a train split"
