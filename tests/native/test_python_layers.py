"""The Python package's imports form no cycle, and point from the tools down to the library."""

import ast
import graphlib

import pytest
from building import ROOT

# For each part, the other parts that may import it.
IMPORTERS = {
    "ddpffi._tools": {"ddpffi.__main__"},
    # The root exports `spawn`.
    "ddpffi._launch": {"ddpffi", "ddpffi._tools", "ddpffi.testing"},
}


def read_package():
    """Return each module's source by its name. A package's includes its stub of exports."""
    sources = {}
    for path in sorted((ROOT / "ddpffi").rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        stub = path.with_suffix(".pyi")
        sources[name] = path.read_text() + (stub.read_text() if stub.exists() else "")
    return sources


SOURCES = read_package()


def imports_in(source):
    """Yield (module, name or None) for each import, in functions and `import_module` too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from ((each.value, None) for each in node.args if isinstance(each, ast.Constant))


def import_graph(sources):
    """Return the modules that each one imports. A lazy export counts as the module that has it."""
    imports = {module: list(imports_in(source)) for module, source in sources.items()}

    def origin(module, name):
        if f"{module}.{name}" in sources:
            return f"{module}.{name}"
        if "export_lazily(" in sources.get(module, ""):
            for inner, exported in imports[module]:
                if exported == name:
                    return origin(inner, name)
        return module

    return {
        module: {origin(*each) for each in found} & sources.keys()
        for module, found in imports.items()
    }


def find_cycle(sources):
    try:
        graphlib.TopologicalSorter(import_graph(sources)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def upward_imports(sources):
    def part(module):
        return ".".join(module.split(".")[:2])

    return [
        (module, other)
        for module, imported in import_graph(sources).items()
        for other in imported
        if part(other) in IMPORTERS and part(module) not in {part(other), *IMPORTERS[part(other)]}
    ]


def private_names_taken(sources):
    """Return the imports of a name with an underscore from another module of the package."""
    return [
        (module, f"{other}.{name}")
        for module, source in sources.items()
        for other, name in imports_in(source)
        if other in sources and name and name.startswith("_") and not name.endswith("__")
        if f"{other}.{name}" not in sources
    ]


def with_line(module, line):
    return SOURCES | {module: f"{SOURCES[module]}\n{line}\n"}


def test_no_modules_import_each_other():
    assert find_cycle(SOURCES) is None


def test_the_library_imports_neither_the_launcher_nor_the_tools():
    assert upward_imports(SOURCES) == []


def test_no_module_imports_a_private_name_of_another():
    assert private_names_taken(SOURCES) == []


def test_no_class_lives_in_an_init_file():
    paths = (ROOT / "ddpffi").rglob("__init__.py")
    trees = {path: ast.walk(ast.parse(path.read_text())) for path in paths}
    assert [p for p, tree in trees.items() if any(isinstance(n, ast.ClassDef) for n in tree)] == []


@pytest.mark.parametrize(
    "line",
    [
        "import ddpffi.a",
        "def later():\n    from ddpffi import a",
        "if TYPE_CHECKING:\n    from ddpffi.a import A",
        "from ddpffi import A",
        "importlib.import_module('ddpffi.a')",
    ],
)
def test_a_planted_cycle_is_found(line):
    sources = {
        "ddpffi": "export_lazily(globals())\nfrom ddpffi.a import A as A",
        "ddpffi.a": "from ddpffi.b import B",
        "ddpffi.b": "import ddpffi.c",
        "ddpffi.c": "",
    }
    assert find_cycle(sources) is None
    assert set(find_cycle(sources | {"ddpffi.c": line})) == {"ddpffi.a", "ddpffi.b", "ddpffi.c"}


def test_a_planted_wrong_import_is_found():
    upward = upward_imports(with_line("ddpffi.elastic", "from ddpffi import spawn"))
    assert ("ddpffi.elastic", "ddpffi._launch.spawn") in upward
    private = private_names_taken(with_line("ddpffi.elastic", "from ddpffi.store import _check"))
    assert ("ddpffi.elastic", "ddpffi.store._check") in private
