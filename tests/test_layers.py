"""Each layer of the package imports only from those below it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "simkernels"
LAYERS = [  # from the bottom up
    {"attributes", "checks", "forking"},
    {"settings"},
    {"similarity", "batch"},
    {"backends"},
    {"verify"},
    {"ops"},
    {"objectives"},
    {"functions"},
    {"measures", "selection"},
    {"losses"},
    {"score"},
    {"public"},
    {"__init__", "files"},
    {"ciml", "analysis", "integrations"},
    {"cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
PARTS = sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})


def imported_parts(path: Path) -> set[str]:
    """The top-level parts of the package that a file imports. The package's own is __init__."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    parts = [[*name.split("."), "__init__"] for name in names]
    return {p[1] if p[1] in LEVEL else "__init__" for p in parts if p[0] == "simkernels"}


@pytest.mark.parametrize("name", PARTS)
def test_a_layer_imports_only_downward(name):
    part, root = name.removesuffix(".py"), PACKAGE / name
    for path in root.rglob("*.py") if root.is_dir() else [root]:
        not_below = {other for other in imported_parts(path) if LEVEL[other] >= LEVEL[part]}
        assert not_below <= {part}, path
