"""The one policy that divides a job's minutes. Pure; imports no torch or numpy."""

import math
from dataclasses import dataclass
from statistics import median_low

from netlathe.search.state import SearchState
from netlathe.spec import MIN_DEFAULT_CANDIDATES, JobSpec

# Upper limits, as fractions of the budget. What a step leaves unused goes to the candidates.
BASELINE_FRACTION = 0.25
ANALYSIS_FRACTION = 0.07
PLANNING_FRACTION = 0.12
OPTIONS_FRACTION = 0.04
INT8_FRACTION = 0.06
# A job with no stated number of candidates trains fewer rather than fall below this.
MIN_TRAINING_FRACTION = 0.68
MIN_ROUND_FACTOR = 1.25  # no round starts with less time than this multiple of its overhead
# For process start-up and file transfers, which no step's time includes.
SLACK_FRACTION, MAX_SLACK_SECONDS = 0.1, 15.0


@dataclass(frozen=True)
class BudgetPolicy:
    """Time allowances for a job in `state`, which has `remaining_seconds` of its budget."""

    spec: JobSpec
    state: SearchState
    remaining_seconds: float

    @property
    def baseline_seconds(self) -> float:
        """To load the inputs and make the baseline."""
        return BASELINE_FRACTION * self._budget_seconds

    @property
    def analysis_seconds(self) -> float:
        """To measure class separation and run the teacher."""
        return ANALYSIS_FRACTION * self._budget_seconds

    @property
    def options_seconds(self) -> float:
        """For all trials of the `auto` options."""
        return OPTIONS_FRACTION * self._budget_seconds

    @property
    def planning_seconds(self) -> float:
        """For the next round. Early rounds get more, since their parents are the largest."""
        spent_seconds = sum(search_round.seconds for search_round in self.state.rounds)
        total_seconds = PLANNING_FRACTION * self._budget_seconds
        return max(0.4 * (total_seconds - spent_seconds), total_seconds / 6)

    @property
    def final_seconds(self) -> float:
        """To score all models on the test split."""
        test_seconds = sum(trial.test_seconds for trial in self.state.trials)
        return self.state.baseline_info.test_seconds + test_seconds

    def count_int8_models(self) -> int:
        """Return how many models to quantize: two, or one if exports are slow."""
        if not self.spec.adds_int8_models:
            return 0
        return 2 if 2 * self._export_estimate <= INT8_FRACTION * self._budget_seconds else 1

    def count_future_candidates(self) -> int:
        """Return how many more candidates to propose."""
        spec, state = self.spec, self.state
        proposed_count = len(state.training_trials)
        count = spec.candidate_count - proposed_count
        if state.phase not in ("analyse", "search"):
            return 0
        if not spec.searches:  # no clock leaves out a plan that the user asked for
            return spec.candidate_count - len(state.trials) if spec.plans else count
        round_seconds = self._planning_estimate + self._export_estimate
        round_count = self._available_seconds / round_seconds
        max_count = math.floor(round_count / MIN_ROUND_FACTOR) - self._untrained_count
        count = min(count, max_count)
        # A job has at least one, and leaves no time unused that would suffice for another.
        required_count = int(not state.rounds or (count > 0 and not self._pending_count))
        if spec.budget.candidates is None:
            overhead_seconds = state.seconds - state.training_seconds + self._reserved_seconds
            allowed_seconds = (1 - MIN_TRAINING_FRACTION) * self._usable_seconds - overhead_seconds
            min_count = MIN_DEFAULT_CANDIDATES + len(spec.compare_with) - proposed_count
            count = min(count, max(math.floor(allowed_seconds / round_seconds), min_count))
            # Even those few train for as long as a round takes to plan and export.
            count = min(count, math.floor((round_count - self._untrained_count) / 2))
        return max(count, required_count)

    def get_training_seconds(self) -> float:
        """Return the equal allowance of each candidate that is not yet trained."""
        future_count = self.count_future_candidates()
        round_seconds = self._planning_estimate + self._export_estimate
        seconds = self._available_seconds - future_count * round_seconds
        return max(seconds, 0) / max(future_count + self._untrained_count, 1)

    @property
    def _budget_seconds(self) -> float:
        return self.spec.budget.minutes * 60

    @property
    def _usable_seconds(self) -> float:
        return self._budget_seconds - min(SLACK_FRACTION * self._budget_seconds, MAX_SLACK_SECONDS)

    @property
    def _untrained_count(self) -> int:
        return sum(trial.status == "proposed" for trial in self.state.training_trials)

    @property
    def _pending_count(self) -> int:
        return sum(trial.status in ("proposed", "trained") for trial in self.state.trials)

    @property
    def _reserved_seconds(self) -> float:
        """For the exports that are due, the int8 models and the test scores."""
        export_count = self._pending_count + self.count_int8_models()
        return export_count * self._export_estimate + self.final_seconds

    @property
    def _available_seconds(self) -> float:
        slack_seconds = self._budget_seconds - self._usable_seconds
        has_options_due = self.spec.tries_options and self.state.effects is None
        reserved_seconds = self._reserved_seconds + has_options_due * self.options_seconds
        return self.remaining_seconds - slack_seconds - reserved_seconds

    @property
    def _planning_estimate(self) -> float:
        """The typical round but the first, whose parent is the largest."""
        first, *later = [search_round.seconds for search_round in self.state.rounds] or [0]
        return median_low(later or [(first or self.planning_seconds * self.spec.searches) / 2])

    @property
    def _export_estimate(self) -> float:
        """To export a model, and to score it on validation and test."""
        info = self.state.baseline_info
        seconds = [
            trial.export_seconds + trial.test_seconds
            for trial in self.state.training_trials
            if trial.export_seconds
        ]
        return max(median_low(seconds or [info.export_seconds * 0.75]), 1e-3)
