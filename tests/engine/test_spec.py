"""The job spec's defaults and validation."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from netlathe.errors import format_validation_error
from netlathe.spec import JobSpec

JOB = {"model": "m", "dataset": "d"}


def test_default_candidate_count_follows_minutes():
    budgets = [JobSpec(**JOB, budget={"minutes": minutes}).budget for minutes in (1, 2, 3, 10)]
    assert [budget.max_candidates for budget in budgets] == [3, 3, 4, 6]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"budget": {"minuts": 3}}, "budget: unknown field 'minuts': did you mean 'minutes'?"),
        ({"operations": ["prune"]}, "operations.0: Input should be 'stretch'"),
        ({"budget": {"minutes": float("nan")}}, "budget.minutes: Input should be a finite number"),
        ({"plans": [{"name": "a", "parent": "b"}]}, "plans: 'a' has no parent 'b'"),
        ({"plans": [{"name": "baseline"}]}, "plans: the name 'baseline' is taken"),
        (
            {"strategy": " search"},
            "strategy: Input should be 'search' or 'separation', not ' search'",
        ),
        ({"recipe": {"epochs": 3}}, "recipe and seeds do not suit a search"),
        (
            {"plans": [{"name": "a"}], "seeds": 3},
            "a control is trained with the same recipe for fixed epochs",
        ),
        ({"plans": [{"name": "control"}], "recipe": {"epochs": 1}}, "the plan name 'control'"),
        ({"compare_with": ["/etc/model.pth"]}, "compare_with.0: String should match"),
    ],
)
def test_validation_error_names_the_field(fields, message):
    with pytest.raises(ValidationError) as caught:
        JobSpec(**JOB, **fields)
    assert format_validation_error(caught.value).startswith(message)


def test_modules_shared_with_the_service_import_no_torch():
    modules = ", ".join(
        f"netlathe.{m}"
        for m in ("spec", "report", "pipeline.scheduler", "context", "search.frontier")
    )
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
