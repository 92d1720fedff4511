"""The file store: when its file stays, goes and starts fresh."""

import fcntl
import os
import resource
import signal
import time
from pathlib import Path

import pytest
from store_support import LONG, Child
from waiting import blocked_in_thread

import ddpffi


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def set_and_stay(pipe, path):
    store = ddpffi.FileStore(path, 2)
    store.set("old", "1")
    pipe.send("set")
    time.sleep(LONG)


def test_a_late_rank_sees_what_a_finished_one_left_and_the_last_cleans_up(path):
    with ddpffi.FileStore(path, 2) as early:
        early.set("a", "1")
    with ddpffi.FileStore(str(path), 2) as late:
        assert (late.path, late.get("a")) == (str(path), b"1")
    assert os.listdir(path.parent) == []


def test_with_no_world_size_the_file_stays(path):
    for expected in 1, 2:
        with ddpffi.FileStore(path) as store:
            assert store.add("runs", 1) == expected
    assert os.listdir(path.parent) == ["store"]


def test_a_killed_jobs_file_starts_fresh(path):
    with Child(set_and_stay, path) as rank:
        rank.receive()
    assert b"old" in path.read_bytes()
    with ddpffi.FileStore(path, 2) as first:
        assert first.num_keys() == 0
        first.set("new", "1")
    with ddpffi.FileStore(path, 2) as second:
        assert (second.check(["old"]), second.check(["new"])) == (False, True)
    assert os.listdir(path.parent) == []


def test_a_killed_ranks_child_does_not_keep_the_job_alive(path):
    def fork_and_stay(pipe):
        store = ddpffi.FileStore(path, 2)
        store.set("old", "1")
        if os.fork() == 0:
            pipe.send(os.getpid())
        time.sleep(LONG)

    with Child(fork_and_stay) as rank:
        orphan = rank.receive()
    try:
        with ddpffi.FileStore(path, 2) as store:
            assert store.num_keys() == 0
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_job_with_survivors_keeps_its_values_until_they_close(path, tmp_path):
    with ddpffi.FileStore(path, 9):
        with Child(set_and_stay, path) as rank:
            rank.receive()
        (tmp_path / "link").symlink_to(path)
        with ddpffi.FileStore(tmp_path / "link", 9) as replacement:
            assert replacement.check(["old"])
    assert os.listdir(tmp_path) == ["link"]


def test_half_a_record_from_a_killed_writer_is_dropped(path):
    with ddpffi.FileStore(path) as first, ddpffi.FileStore(path) as second:
        first.set("whole", "1")
        first.set("torn", "x" * 100)
        torn = path.read_bytes()[-(4 + 5 + 4 + 100) : -1]
        first.delete_key("torn")
        with path.open("ab") as log:
            log.write(torn)
        assert not second.check(["torn"])
        second.set("after", "2")
        assert (first.num_keys(), first.get("after")) == (2, b"2")


def test_a_full_disk_writes_nothing(path):
    def write_too_much(pipe):
        with ddpffi.FileStore(path) as store:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            with pytest.raises(OSError, match="cannot write the store's file"):
                store.multi_set(["small", "large"], ["1", bytes(8192)])
            store.set("after", "1")
            pipe.send(store.num_keys())

    with Child(write_too_much) as child:
        assert child.receive() == 1


def test_reading_does_not_grow_the_file(path):
    with ddpffi.FileStore(path) as store:
        store.set("a", "1")
        size = path.stat().st_size
        store.get("a")
        store.compare_set("a", "other", "2")
        store.delete_key("missing")
        with pytest.raises(TimeoutError):
            store.wait(["missing"], 0.02)
        assert path.stat().st_size == size


def test_a_lock_that_is_never_released_times_out(path):
    with ddpffi.FileStore(path, timeout=0.1) as store, path.open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with pytest.raises(ddpffi.TimeoutError, match="unlock"):
            store.check(["a"])


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ddpffi.FileStore("store", 1):
        monkeypatch.chdir("/")
    assert os.listdir(tmp_path) == []


def test_bad_paths_harm_nothing(tmp_path):
    (tmp_path / "notes").write_text("my only copy")
    os.mkfifo(tmp_path / "fifo")
    for bad, cause in [
        (tmp_path / "notes", "not a store's file"),
        (tmp_path / "fifo", "not a regular file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "missing" / "store", "missing/store: No such file"),
        ("", "path is empty"),
    ]:
        with pytest.raises(ddpffi.Error, match=cause):
            ddpffi.FileStore(bad, 1)
    assert sorted(os.listdir(tmp_path)) == ["fifo", "notes"]
    assert (tmp_path / "notes").read_text() == "my only copy"


@pytest.mark.parametrize("content", ["", "someone else's"])
def test_a_lock_file_that_was_there_before_stays(tmp_path, content):
    (theirs := tmp_path / "job.lock").write_text(content)
    path = str(tmp_path / "job")
    with ddpffi.FileStore(path, 2) as first, ddpffi.FileStore(path, 2) as second:
        first.set("key", "value")
        assert second.get("key") == b"value"
    assert list(tmp_path.iterdir()) == [theirs]
    assert theirs.read_text() == content


@pytest.mark.parametrize("sizes", [(-1, -1, -1), (-1, 2, 2), (2, 2, -1)])
def test_values_that_stay_outlast_a_killed_reader(path, sizes):
    def read_and_stay(pipe):
        store = ddpffi.FileStore(path, sizes[1])
        pipe.send(store.get("done"))
        time.sleep(LONG)

    with ddpffi.FileStore(path, sizes[0]) as store:
        store.set("done", "41")
    with Child(read_and_stay) as reader:
        assert reader.receive() == b"41"
    for _ in range(2):
        with ddpffi.FileStore(path, sizes[2], timeout=1) as store:
            assert store.get("done") == b"41"


def test_groups_form_in_a_file_that_keeps_a_killed_jobs_values(path):
    def wait_for_the_other_rank(pipe, rank):
        store = ddpffi.FileStore(path)
        store.add("starts", 1)
        blocked_in_thread(ddpffi.ProcessGroup, store, rank, 2)
        pipe.send("waiting")
        time.sleep(LONG)

    def form(rank):
        with ddpffi.FileStore(path) as store, ddpffi.ProcessGroup(store, rank, 2, timeout=20):
            return store.get("starts")

    for rank in range(2):
        with Child(wait_for_the_other_rank, rank) as child:
            child.receive()
    assert ddpffi.spawn(form, nprocs=2) == [b"2"] * 2


@pytest.mark.parametrize("other", ["host", "boot", "container"])
def test_a_file_is_not_wiped_if_its_owners_lock_may_be_out_of_sight(path, other):
    with Child(set_and_stay, path) as rank:
        rank.receive()
    boot, name = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.uname().nodename
    moved = (
        boot if other == "container" else "0" * len(boot),
        name if other == "boot" else "?" * len(name),
    )
    log = path.read_bytes().replace(f"{boot}/{name}".encode(), "/".join(moved).encode())
    path.write_bytes(log)
    if other == "host":
        with pytest.raises(ddpffi.SystemCallError, match=r"open on the host \?"):
            ddpffi.FileStore(path, 2)
        assert path.read_bytes() == log
    else:
        with ddpffi.FileStore(path, 2) as store:
            assert store.num_keys() == 0
