"""bindings/conformance, on each language alone and on mixed jobs. `make embed` runs these."""

import contextlib

import pytest
import suite

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# In the mixed jobs, each language takes each rank.
JOBS = [
    *(f"{language},{language},{language}:shm" for language in suite.COMMANDS),
    "go,ruby,rust:shm",
    "ruby,rust,python:shm",
    "rust,python,go:shm",
    "python,go,ruby:gloo",
]


@pytest.fixture(scope="module", params=JOBS)
def job(request, built):
    languages, backend = request.param.split(":")
    with contextlib.closing(suite.Job(languages.split(","), backend)) as ranks:
        yield ranks


@pytest.mark.parametrize("case", suite.read_cases(), ids=lambda case: case.name)
def test_a_case(job, case, tmp_path, port):
    job.run(case, tmp_path, port)


@pytest.mark.parametrize(
    "line",
    [
        "all_reduce out=int8:1 op=sum -> int8:{3|3|4}",
        "all_reduce out=int8:1 op=sum -> uint8:3",
        "all_reduce out=int8:{1|1|1,1} op=sum -> error MISMATCH 1",
        "barrier -> error MISMATCH ...",
        "unknown ->",
    ],
)
def test_a_wrong_answer_fails_the_case(built, tmp_path, line):
    ranks = suite.Job(["rust"] * 3, "shm")
    with contextlib.closing(ranks), pytest.raises(AssertionError, match=r"rank 2 \(rust\) gave"):
        ranks.run(suite.Case("wrong", [line]), tmp_path, 0)
