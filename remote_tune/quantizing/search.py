"""The few plans that are within the error, and likeliest to be the fastest."""

import bisect
from collections.abc import Sequence

from remote_tune.quantizing.quantizer import Plan, Progress, Quantizer

# Other samples will give another error. A plan leaves room for three standard errors of the
# difference between two sets.
MARGIN = 3 * 2**0.5
MOST_ADDITIONS = 6
LEAST_HARM = 1e-5


class Search:
    """`gains` has the time that each group saves when all are in int8."""

    def __init__(
        self, quantizer: Quantizer, gains: Sequence[float], max_error: float, progress: Progress
    ) -> None:
        self._quantizer, self._gains, self._max_error = quantizer, gains, max_error
        self._progress, self._tried = progress, set[Plan]()

    def plans(self) -> list[Plan]:
        every = frozenset(range(len(self._gains)))
        best = frozenset(n for n in every if self._gains[n] > 0)
        if best and not self._passes(best):
            best = self._most_that_pass(best)
        # Each border between int8 and float is a conversion, which may outweigh a layer's gain.
        filled = best | {n for n in every if {n - 1, n + 1} & every <= best}
        pruned = frozenset(n for n in best if {n - 1, n + 1} & best)
        return [x for x in dict.fromkeys([best, filled, pruned, every]) if x and self._passes(x)]

    def _most_that_pass(self, groups: Plan) -> Plan:
        """Squared errors add up, roughly. So groups are taken by their gain for that price."""
        harms = {}
        for done, group in enumerate(sorted(groups)):
            self._progress("finding the layers that int8 hurts", done, len(groups))
            harms[group] = max(self._quantizer.harm(group), LEAST_HARM)
        order = sorted(groups, key=lambda n: harms[n] ** 2 / self._gains[n])
        counts = range(1, len(order))
        count = bisect.bisect(counts, False, key=lambda n: not self._passes(frozenset(order[:n])))
        plan = frozenset(order[:count])
        # What follows the first that is too many may still fit, if it does less harm than that.
        others = [n for n in order[count + 1 :] if harms[n] < harms[order[count]]]
        for group in others[:MOST_ADDITIONS]:
            plan = plan | {group} if self._passes(plan | {group}) else plan
        return plan

    def _passes(self, plan: Plan) -> bool:
        most = len(self._gains).bit_length() + MOST_ADDITIONS + 4
        self._progress("measuring plans on the held-out samples", len(self._tried), most)
        self._tried.add(plan)
        accuracy = self._quantizer.accuracy(plan)
        if accuracy.scores:
            return accuracy.error <= self._max_error
        highs = (x + MARGIN * accuracy.spreads[name] for name, x in accuracy.errors.items())
        return all(high <= self._max_error for high in highs)
