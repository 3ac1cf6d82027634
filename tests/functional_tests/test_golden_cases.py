"""Every checked-in case, against this platform's golden values. CONTRIBUTING.md says how to update them."""

import warnings
from pathlib import Path

import pytest

from megatron_det.golden.case_file import find_cases, load_case, opted_out_by
from megatron_det.golden.platforms import platform_key
from megatron_det.golden.values import load_golden
from megatron_det.verify.cases.runner import NO_GOLDENS, Runner

ROOT = Path(__file__).parents[2]
CASES = [load_case(folder) for folder in find_cases([Path(__file__).parent / "test_cases"])]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


@every_case
def test_the_case_gives_its_golden_values(runner, case):
    outcome = runner.run(case)
    print(outcome)
    if not outcome.passed:
        pytest.fail(str(outcome), pytrace=False)
    if outcome.verdict == NO_GOLDENS:
        warnings.warn(str(outcome), stacklevel=1)
    else:
        assert outcome.verdict == ("approximate" if opted_out_by(case.environment) else "bit-exact")


@every_case
@pytest.mark.parametrize("environment", ["oldest", "newest"])
def test_each_ci_environment_has_twenty_golden_steps(case, environment):
    """Or a new pin would turn every case above into the weaker check of a platform without values."""
    lines = (ROOT / ".ci" / f"{environment}.txt").read_text().splitlines()
    pins = dict(line.replace("-", "_").split("==") for line in lines if "==" in line)
    key = platform_key({"portable_cpu": True, **pins})
    golden = load_golden(ROOT / "golden_values" / case.golden_name / f"{key}.json")
    for metric in ("lm loss", "grad-norm", "params-norm", "num-zeros"):
        assert len(golden.series[metric].values) >= 20
    assert ("state" in golden.series) == (not opted_out_by(case.environment))


def test_no_golden_values_have_lost_their_case():
    folders = {path.name for path in (ROOT / "golden_values").iterdir() if path.is_dir()}
    assert folders == {case.golden_name for case in CASES}
