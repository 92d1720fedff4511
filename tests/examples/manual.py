"""Reading the manual's samples, and running them as a reader would.

- A block whose first comment is a file's name, as in `# train.py`, is saved under that name. One
  that starts with `# train.py, continued` is added to the file.
- Any other block of Python or C is a whole program for two ranks.
- A block of `sh` runs in the folder of those files. Lines that end in `# on node0` and `# on node1`
  run together on simulated hosts.
- Each line of a block of `text` that follows a block of `sh` must be in that one's output.
"""

import contextlib
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from launching import MPIRUN_PERMISSIONS, finish, started

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FILE_NAME = re.compile(r"(?:#!.*\n)?(?:#|/\*) (\w+\.\w+)(, continued)?(?: \*/)?\n")
_ON_HOST = re.compile(r"(?m)^(.*?) +# on node(\d)$")


@dataclass
class Block:
    language: str
    text: str
    output: str = ""

    @property
    def file_name(self):
        return (found := _FILE_NAME.match(self.text)) and found[1]

    @property
    def needs_hosts(self):
        return bool(_ON_HOST.search(self.text))


def blocks_of(page):
    blocks = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "text" and blocks and blocks[-1].language == "sh":
            blocks[-1].output += text
        else:
            blocks.append(Block(language, text))
    return blocks


def page_named(name):
    return next(page for page in MANUAL if page.stem == name)


def commands_of(name):
    return [block for block in blocks_of(page_named(name)) if block.language == "sh"]


def assert_prints(output, expected):
    lines = output.splitlines()
    assert [line for line in expected.splitlines() if line not in lines] == [], output


class Reader:
    """Somebody with an empty folder, in which they save a page's files and type its commands."""

    def __init__(self, folder):
        self.folder = folder
        self.hosts = []
        (folder / "bin").mkdir()
        paths = folder / "bin", Path(sys.executable).parent, os.environ["PATH"]
        self.env = {"PATH": os.pathsep.join(map(str, paths)), **MPIRUN_PERMISSIONS}

    def save_files_of(self, name):
        for block in blocks_of(page_named(name)):
            if found := _FILE_NAME.match(block.text):
                with open(self.folder / found[1], "a" if found[2] else "w") as file:
                    file.write(f"\n\n{block.text}" if found[2] else block.text)

    def provide(self, command, script):
        """Put a stand-in on the path, for a command that this machine lacks."""
        path = self.folder / "bin" / command
        path.write_text(f"#!/bin/bash -e\n{script}\n")
        path.chmod(0o755)

    def use_hosts(self, hosts, names=("node0", "node1")):
        self.hosts = hosts
        known = "".join(f"{host.address} {name}\n" for host, name in zip(hosts, names, strict=True))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{known}")

    def on_host(self, number):
        """Return the words that run a command there. The mount is private to that command."""
        mount = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.folder / "hosts"]
        return shlex.join(map(str, [*self.hosts[number].launcher, *mount]))

    def start(self, script, **env):
        return started("bash", "-e", "-c", script, cwd=self.folder, env=self.env | env)

    def type(self, script, **env):
        """Run commands, and return all that they print."""
        lines = _ON_HOST.findall(script)
        scripts = [f"exec {self.on_host(int(number))} {line}" for line, number in lines] or [script]
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(self.start(each, **env)) for each in scripts]
            return "".join(text for process in running for text in finish(process))

    def follow(self, block):
        output = self.type(block.text)
        assert_prints(output, block.output)
        assert "Traceback" not in output
        return output
