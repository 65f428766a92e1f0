"""What a search knows between its rounds, and what it concludes from that."""

from dataclasses import asdict, dataclass, field, replace

from fusery.documents import Data

MARGIN = 0.97  # of the default's time, which a winner must stay under
_WINS = 0.75  # the share of the turns in which it must be faster, too
_FINALISTS = 3
_MOST_ELSEWHERE = 1.1  # of the default's time, at other values of open sizes


def stands(trial: Data, margin: float = MARGIN, is_holder: bool = False) -> bool:
    """A newcomer has to be clearly faster than what it raced; the holder only no slower."""
    if trial["metadata"].get("elsewhere", 0) > _MOST_ELSEWHERE:
        return False
    if is_holder:
        return bool(trial["score"] <= 1)
    return bool(trial["score"] < margin and trial["metadata"].get("wins", 0) >= _WINS)


def is_undecided(trial: Data) -> bool:
    """Whether its end says nothing of its choices."""
    return trial["status"] in ("timeout", "cancelled")


@dataclass
class KernelSearch:
    """A trial has `choices`, `digest` and `status`, and if that is "ok" a `value` and a `score`.

    A score is relative to the default's in the same measurement, so past ones still compare.
    """

    subject: Data
    earlier: list[Data] = field(default_factory=list)  # the trials of past searches
    best: Data | None = None  # the last confirmed winner
    trials: list[Data] = field(default_factory=list)
    default: Data | None = None  # the first trial that worked, and the blob of its `code`
    samples: Data = field(default_factory=dict)  # a blob for each size, if the client measures
    exhausted: bool = False
    concluded: bool = False

    @property
    def ranked(self) -> list[Data]:
        latest = {trial["digest"]: trial for trial in (*self.earlier, *self.trials)}
        good = [trial for trial in latest.values() if trial["status"] == "ok"]
        return sorted(good, key=lambda trial: trial["score"])

    @property
    def finalists(self) -> list[Data]:
        if self.default is None:
            return []
        leading = [trial for trial in self.ranked[:_FINALISTS] if trial["score"] < MARGIN]
        found = {trial["digest"]: trial for trial in (*leading, *filter(None, [self.best]))}
        found.pop(self.default["digest"], None)
        return [{"choices": trial["choices"], "digest": digest} for digest, trial in found.items()]

    def winner(self, retimed: list[Data]) -> Data | None:
        holder = self.best and self.best["digest"]
        worked = [trial for trial in retimed if trial["status"] == "ok"]
        standing = [trial for trial in worked if stands(trial, is_holder=trial["digest"] == holder)]
        return min(standing, key=lambda trial: trial["score"], default=None)


@dataclass
class State:
    kernels: list[KernelSearch]
    started: float
    on: str
    processor: str
    last_event: int = 0
    candidates: int = 0  # how many have been started
    current: int = 0  # the kernel that the round is for
    round: list[Data] = field(default_factory=list)
    confirming: bool = False

    def to_data(self) -> Data:
        return asdict(self)

    @staticmethod
    def from_data(data: Data) -> "State":
        return replace(State(**data), kernels=[KernelSearch(**each) for each in data["kernels"]])

    def most_promising(self, timed: bool) -> int | None:
        """Trials are shared out in proportion to time, which until it is measured is estimated."""
        seconds = {
            index: each.default["value"] * each.subject["launches"]
            for index, each in enumerate(self.kernels)
            if timed and each.default
        }
        work = [max(each.subject["work"], 1) for each in self.kernels]
        pace = sum(seconds.values()) / sum(work[index] for index in seconds) if seconds else 1

        def promise(index: int) -> float:
            search = self.kernels[index]
            tried = len(search.trials) + len(search.earlier)
            return float(seconds.get(index, work[index] * pace) / (tried + 2))

        unspent = [index for index, each in enumerate(self.kernels) if not each.exhausted]
        return max(unspent, key=promise, default=None)
