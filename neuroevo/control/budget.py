"""How a search's environment steps are shared between training and validation."""

from dataclasses import dataclass

VALIDATION_SHARE = 0.2  # the share of the budget that validation may use
HEADROOM = 2  # episodes are planned to last up to this many times as long as those seen so far


@dataclass
class StepBudget:
    """The environment steps of a search. It plans for long episodes, so that the total is not exceeded."""

    total: int
    time_limit: int
    longest_episode: int

    @property
    def episode_steps(self) -> int:
        """The steps to set aside for one episode."""
        return min(HEADROOM * self.longest_episode, self.time_limit)

    def validation_episodes(self, wanted: int, limit_is_known: bool, validations: int) -> int:
        """Return the number of validation episodes, so that at least `validations` nets can play them.

        Those of a good net may be far longer than any so far.
        """
        steps = self.time_limit if limit_is_known else self.episode_steps
        return max(min(wanted, int(VALIDATION_SHARE * self.total / validations / steps)), 2)

    def episodes_left(self, spent: int) -> int:
        """Return the number of episodes that fit into the budget after `spent` steps."""
        return (self.total - spent) // self.episode_steps

    def validation_left(self, spent: int, spent_on_validation: int) -> int:
        """Return the steps that are left of both the budget and validation's share of it."""
        share_left = int(VALIDATION_SHARE * self.total) - spent_on_validation
        return min(share_left, self.total - spent)
