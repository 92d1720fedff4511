"""Each package's own tests, its linters, and its README from an empty folder."""

import os
import re
import shutil
import sys
import sysconfig

import pytest
from embedding import ROOT, make
from launching import run

import ddpffi

BINDINGS = ROOT / "bindings"
slow = pytest.mark.slow


def test_the_raw_layers_follow_the_header():
    run(sys.executable, ROOT / "tools/generate_bindings.py", "--check")


def test_the_check_names_a_stale_layer_and_the_cure(tmp_path):
    for folder in ("bindings", "cshim/include", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("target"))
    header = tmp_path / "cshim/include/ddpffi.h"
    header.write_text(header.read_text().replace("DDP_HOOK_NOOP", "DDP_HOOK_NONE"))
    _, error = run(sys.executable, tmp_path / "tools/generate_bindings.py", "--check", code=1)
    assert error.count("bindings/") == 5
    assert "run `python tools/generate_bindings.py`" in error


def test_the_packages_have_the_librarys_version():
    for manifest in ("ruby/ddpffi.gemspec", "rust/Cargo.toml"):
        assert f'version = "{ddpffi.__version__}"' in (BINDINGS / manifest).read_text()


@slow
def test_the_formatters_and_linters_pass(built):
    make(BINDINGS, "lint")


@slow
@pytest.mark.parametrize(
    ("language", "command", "success"),
    [
        ("go", "go test -count=1 -timeout=120s .", r"^ok"),
        ("ruby", "ruby -w -Ilib test/ddpffi_test.rb", r"[1-9]\d* runs, .* 0 skips"),
        ("rust", "cargo test --offline", r"ok\. [1-9]"),
    ],
    ids=["go", "ruby", "rust"],
)
def test_a_packages_own_tests_pass(built, language, command, success):
    assert re.search(success, run(*command.split(), cwd=BINDINGS / language)[0])


@slow
@pytest.mark.parametrize(
    ("language", "file"), [("go", "main.go"), ("ruby", "train.rb"), ("rust", "src/main.rs")]
)
def test_a_readme_goes_from_nothing_to_two_ranks(tmp_path, language, file):
    readme = (BINDINGS / language / "README.md").read_text()
    before, program, after = re.findall(r"^```.+?\n(.*?)^```", readme, re.M | re.S)[:3]
    assert f"Put this in `{file}`" in readme
    variables = {
        "DDPFFI": str(ROOT),
        "GEM_HOME": str(tmp_path / "gems"),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PROGRAM": program,
    }
    variables |= dict.fromkeys(["CARGO_TARGET_DIR", "DDPFFI_LIBRARY", "PKG_CONFIG_PATH"])
    script = f'{before}printf %s "$PROGRAM" >{file}\n{after}'
    output, _ = run("sh", "-ec", script, cwd=tmp_path, env=variables)
    assert sorted(output.splitlines()[-2:]) == ["rank 0 found 3.00", "rank 1 found 3.00"]
