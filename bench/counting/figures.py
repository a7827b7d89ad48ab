"""A count beside its goal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """With neither bound it has no goal. A value of None could not be counted, and misses."""

    what: str
    value: float | None
    least: float | None = None
    most: float | None = None

    @property
    def is_missed(self) -> bool:
        if self.value is None:
            return True
        is_low = self.least is not None and self.value < self.least
        return is_low or (self.most is not None and self.value > self.most)

    @property
    def goal(self) -> str:
        if self.least is not None and self.most is not None:
            return f"{self.least:,g}" if self.least == self.most else f"{self.least:,g} to {self.most:,g}"
        if self.least is not None:
            return f"at least {self.least:,g}"
        return "" if self.most is None else f"at most {self.most:,g}"

    def cells(self) -> list[str]:
        if self.value is None:
            return [self.what, "not counted", self.goal, "missed"]
        is_whole = self.value >= 1000 or self.value == round(self.value)
        verdict = "missed" if self.is_missed else "met" if self.goal else ""
        return [self.what, f"{self.value:,.{0 if is_whole else 2}f}", self.goal, verdict]
