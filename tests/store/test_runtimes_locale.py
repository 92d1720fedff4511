"""A runtime whose global C++ locale writes numbers as German does."""

import ctypes
import os

from fault_support import run as run_ranks
from fault_support import total_of_ranks
from launching import run

import ddpffi

SOURCE = r"""
#include <locale>
struct German : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};
const auto before = std::locale::global(std::locale(std::locale::classic(), new German));
"""


def test_ranks_meet_whatever_their_locales(tmp_path, port):
    (tmp_path / "german.cpp").write_text(SOURCE)
    run("c++", "-shared", "-fPIC", tmp_path / "german.cpp", "-o", tmp_path / "german.so")

    def body(me):
        if me.rank == 1:
            ctypes.CDLL(str(tmp_path / "german.so"))
        os.environ.update(DDPFFI_HOST_TIMEOUT="20.5", TORCHELASTIC_RUN_ID="a")
        url = f"tcp://127.0.0.1:{port}"
        with ddpffi.ProcessGroup.from_url(url, me.rank, 2, "gloo") as group:
            total = total_of_ranks(group, 1 << 18)
            try:
                group.all_reduce(bytearray(1000 + me.rank))
            except ddpffi.MismatchError as error:
                return total, "[1001]" in str(error)

    assert run_ranks(body, 2) == [(3, True)] * 2
