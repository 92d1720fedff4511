"""The membership consensus on generated schedules: see membership_schedules.cpp."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "cshim"
SPLIT = "a group has two successors"
STOPPED = "but the job stopped"
# Each rule as it stands in consensus.cpp, a weaker form of it, and the promise that then breaks.
WEAKENINGS = {
    "half is a quorum": (
        "2 * count > configuration().members.size() - mine_.exited.size()",
        "2 * count >= configuration().members.size() - mine_.exited.size()",
        SPLIT,
    ),
    "a refusal proves an exit": (
        "++peers_[peer].link_failures",
        "note_exit(peer, {})",
        SPLIT,
    ),
    "a witness need not know of a later group": (
        "if (epoch > configuration().epoch) return adopt(last.configuration);",
        "",
        SPLIT,
    ),
    "the votes of the dead are ignored": (
        "for (const auto& [id, last] : mine_.exited) compare(last);",
        "",
        SPLIT,
    ),
    "the promises of the dead are ignored": ("promise(last.promised);", "", SPLIT),
    "a leader ignores earlier proposals": (
        "latest->accepted.round > 0 ? std::optional(latest->proposal) : plan",
        "plan",
        SPLIT,
    ),
    "a leader needs no promises": ("other.promised == ballot", "true", SPLIT),
    "a promise is as good as a vote": (
        "other.accepted == ballot",
        "other.promised == ballot",
        SPLIT,
    ),
    "a promise may be taken back": (
        "ballot <= vote().promised",
        "ballot == vote().promised",
        SPLIT,
    ),
    "votes are not recorded": (
        "std::exchange(output_, {})",
        "Output{vote().promised.round == 0 && output_.must_record,"
        " std::exchange(output_, {}).recipients}",
        SPLIT,
    ),
    "a learner votes": (
        "includes(configuration.members, self)",
        "true",
        "a learner voted",
    ),
    "one member can grow the group": (
        "entry.second.status->offered_mesh == mine_.offered_mesh",
        "true",
        "a grown group that it has no links in",
    ),
    "exits do not lower the quorum": (
        "configuration().members.size() - mine_.exited.size()",
        "configuration().members.size()",
        STOPPED,
    ),
    "exits are not passed on": (
        "for (const auto& [id, last] : status.exited) note_exit(id, is_current ? last : Vote());",
        "",
        STOPPED,
    ),
    "broken links are ignored": ("most == 0", "true", "neither ended nor gave up"),
    "a dispute is settled at once": (
        "now_ - *disputed_since_ < timing_.grace",
        "false",
        "a rank that had no fault was left out",
    ),
    "nobody takes over from a leader": (
        "now_ - stalled_since >= timing_.heartbeat * (2 + last.round + turn)",
        "false",
        "neither ended nor gave up",
    ),
    "long work counts as silence": (
        "if (peers_.contains(peer)) peers_[peer] = {peers_[peer].status, now_, {}, 0};",
        "",
        STOPPED,
    ),
}


def weakenable(source):
    """Return the source with every rule behind a switch, so that one build serves for all."""
    # A rule that lies inside another comes after it, and is replaced in the original form only.
    for number, (rule, weaker, _) in enumerate(WEAKENINGS.values()):
        pattern = re.compile(r"\s+".join(map(re.escape, rule.split())))
        assert pattern.search(source), rule
        switch = f"weakened == {number}"
        both = (
            f"if ({switch}) {{{weaker}}} else {{{rule}}}"
            if rule.endswith(";")
            else f"({switch} ? (void)({weaker}) : (void)({rule}))"
            if rule.startswith("++")
            else f"({switch} ? ({weaker}) : ({rule}))"
        )
        last = list(pattern.finditer(source))[-1]
        source = source[: last.start()] + both + source[last.end() :]
    return f'#include <cstdlib>\nconst int weakened = std::atoi(std::getenv("WEAKENED"));\n{source}'


@pytest.fixture(scope="module")
def schedules(tmp_path_factory):
    """A function that runs so many schedules, with one rule weakened or none."""
    folder = tmp_path_factory.mktemp("schedules")
    consensus, program = folder / "consensus.cpp", folder / "schedules"
    consensus.write_text(weakenable((SOURCES / "elastic/consensus.cpp").read_text()))
    compiler = [*filter(shutil.which, ["ccache"]), "c++", "-std=c++20", "-O1", f"-I{SOURCES}"]
    for source, name in (HERE / "membership_schedules.cpp", "driver.o"), (consensus, "rules.o"):
        subprocess.run([*compiler, "-c", source, "-o", folder / name], check=True)
    subprocess.run(["c++", *folder.glob("*.o"), "-o", program], check=True)

    def run(count, weakened=-1, promise=""):
        environment = {**os.environ, "WEAKENED": str(weakened)}
        words = [program, str(count), promise]
        return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    "count", [10_000, pytest.param(1_000_000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_no_schedule_splits_a_job_or_stops_one_that_could_go_on(schedules, count):
    done = schedules(count)
    assert done.returncode == 0, done.stdout
    words = done.stdout.split()
    # The schedules must reach each kind of case often.
    assert len(words) == 10
    assert min(map(int, words[1::2])) > count / 20, done.stdout


@pytest.mark.parametrize("name", WEAKENINGS)
def test_the_schedules_catch_a_weakened_rule(schedules, name):
    promise = WEAKENINGS[name][2]
    done = schedules(10_000, list(WEAKENINGS).index(name), promise)
    assert done.returncode == 1
    assert promise in done.stdout
