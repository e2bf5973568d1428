"""The utility of an alarm by its time before an event, as a source declares it for a label with times."""

import numpy as np
from pydantic import BaseModel


class Utility(BaseModel, frozen=True, extra="forbid"):
    """A piecewise linear utility, in the form of the PhysioNet/CinC Challenge 2019.

    The three times are in hours from the onset, negative before it. The label turns 1 at `optimal_hours`, and stays 1.
    """

    early_hours: float
    """From here to `optimal_hours`, the utility of an alarm rises from 0 to 1."""
    optimal_hours: float
    late_hours: float
    """From `optimal_hours` to here, that of an alarm falls to 0, and that of no alarm to minus `miss_cost`."""
    false_alarm_cost: float
    miss_cost: float

    def compute_gains(self, hours_from_onset: np.ndarray) -> np.ndarray:
        """Return the utility of an alarm minus that of no alarm. `hours_from_onset` is NaN without an event."""
        rise = (hours_from_onset - self.early_hours) / (self.optimal_hours - self.early_hours)
        delay = (hours_from_onset - self.optimal_hours) / (self.late_hours - self.optimal_hours)
        gains = np.where(delay > 0, 1 - delay + self.miss_cost * delay, np.fmax(rise, -self.false_alarm_cost))
        return np.where(delay > 1, 0.0, gains)

    @property
    def threshold(self) -> float:
        """The calibrated risk at which an alarm's expected gain is 0. It depends on no data.

        An alarm costs `false_alarm_cost`. At a risk of p, it recovers p times an hourly event's total gain over that
        cost, per positive sample.
        """
        hours = np.arange(self.early_hours, self.late_hours + 1)
        total_gain = (self.compute_gains(hours) + self.false_alarm_cost).sum()
        return float(self.false_alarm_cost * (hours >= self.optimal_hours).sum() / total_gain)
