"""Is a fall in a share of right answers harm, or chance? Both models answered the same cases."""

import math
from dataclasses import dataclass
from itertools import count
from statistics import NormalDist

FALSE_ALARMS = 0.1  # at most, in all the figures together, between two equally good models


@dataclass(frozen=True)
class Fall:
    """Of one figure, in one update or over several."""

    lost: int  # the cases that went from right to wrong
    gained: int
    points: float  # what that comes to, in percent of the cases
    since: int | None = None  # the version from which it is counted
    variance: float | None = None  # of the `points` of a figure that counts no cases, as an AUROC

    @classmethod
    def of(cls, lost: int, gained: int, cases: int, since: int | None = None) -> "Fall":
        return cls(lost, gained, 100 * (lost - gained) / max(cases, 1), since)

    def after(self, earlier: "Fall | None") -> "Fall":
        """Page's CUSUM: falls add up, until the figure is back at its best."""
        if earlier is None or earlier.points <= 0:
            return self
        lost, gained = self.lost + earlier.lost, self.gained + earlier.gained
        variance = None if self.variance is None else self.variance + (earlier.variance or 0)
        return Fall(lost, gained, self.points + earlier.points, earlier.since, variance)


@dataclass(frozen=True)
class Bar:
    """What a fall must exceed to be harm."""

    margin: float  # points
    figures: int  # that are judged together

    @property
    def z(self) -> float:
        return NormalDist().inv_cdf(1 - FALSE_ALARMS / self.figures)

    def is_harm(self, fall: Fall, cases: int) -> bool:
        """By McNemar's test. To lose most of the cases is harm, even if they are too few for it."""
        net, variance = fall.lost - fall.gained, min(fall.lost + fall.gained, cases)
        size, spread = (net, variance) if fall.variance is None else (fall.points, fall.variance)
        beyond_chance = size > self.z * math.sqrt(spread) or fall.points > 50
        return beyond_chance and fall.points > self.margin + 1e-9

    def least_harm(self, cases: int, gained: int) -> float | None:
        """The smallest fall that so many cases can show, in points, beside those that gained."""
        falls = (Fall.of(gained + net, gained, cases) for net in range(1, cases + 1))
        return next((fall.points for fall in falls if self.is_harm(fall, cases)), None)

    def cases_to_show(self, points: float, gaining: float) -> int:
        """How many show a fall of so many `points`, above the margin, if that share gains."""

        def shows(cases: int) -> bool:
            gained, net = round(gaining * cases), math.floor(points * cases / 100)
            return self.is_harm(Fall.of(gained + net, gained, cases), cases)

        return next(filter(shows, count(1)))
