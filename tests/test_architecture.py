"""Which part of the code may import which. docs/development.md draws the same map."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from support import ROOT

PACKAGES = {"bicrcl": ROOT, "bicrcl_export": ROOT / "export", "bicrcl_bench": ROOT / "bench"}
BASE = "errors utils config version migrations"
# Each part, with the others of its package that it may import. `api` and `cli` may import all.
MAY_IMPORT = {
    "bicrcl": {
        **dict.fromkeys(BASE.split(), "errors utils migrations"),
        "images": "",
        "slides": f"{BASE} images",
        "data": f"{BASE} images slides",
        "metrics": BASE,
        "decisions": f"{BASE} data metrics",
        "history": f"{BASE} data metrics",
        "evaluation": f"{BASE} images data decisions metrics history",
        "maps": f"{BASE} images slides data decisions",
        "runtime": f"{BASE} images slides data decisions metrics history evaluation maps",
        "archive": f"{BASE} images data decisions history runtime",
        "nn": BASE,
        "learning": f"{BASE} images data decisions metrics history nn",
        "corrections": f"{BASE} data history nn learning",
        "run": f"{BASE} slides data decisions history runtime evaluation nn learning corrections",
        "estimator": f"{BASE} api data decisions runtime run",
    },
    "bicrcl_export": {
        "options": "",
        "graphs": "",
        "bundle": "",
        "verify": "bundle",
        "int8_plan": "",
        "selection": "int8_plan options graphs bundle verify",
        "threshold": "options bundle",
        "exporting": "options graphs bundle selection threshold verify",
        "service": "api exporting options bundle",
    },
    "bicrcl_bench": {"accuracy": "", "speed": "", "demo": "", "__main__": "cli"},
}
NO_PYTORCH = ["utils", "images", "data", "metrics", "decisions", "history", "runtime", "evaluation"]
NO_PYTORCH += ["slides", "maps", "archive"]
NO_PYTORCH = [
    *(f"bicrcl.{p}" for p in NO_PYTORCH),
    "bicrcl_export.bundle",
    "bicrcl_export.service.serve",
]


def imports(for_types=False):
    """Each module with those of ours that it imports, at the top or inside a function."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for package, root in PACKAGES.items()
        for file in (root / package).rglob("*.py")
    }
    files.pop("bicrcl_export")  # it only hands on public names, when they are asked for
    for module, file in files.items():
        tree, found = ast.parse(file.read_text()), set()
        if not for_types:
            tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = module if file.name == "__init__.py" else module.rpartition(".")[0]
                source = resolve_name("." * node.level + (node.module or ""), package)
                named = (f"{source}.{alias.name}" for alias in node.names)
                found |= {name if name in files else source for name in named}
        yield module, found & files.keys()


def test_imports_run_one_way():
    graph, rank = dict(imports()), list(PACKAGES).index
    for module, used in graph.items():
        assert all(rank(u.split(".")[0]) <= rank(module.split(".")[0]) for u in used), module


def test_no_modules_import_each_other_even_late_or_only_for_types():
    graph = dict(imports(for_types=True))
    assert "bicrcl.maps.mapping" in graph["bicrcl.runtime.predictor"]  # inside a function
    assert "bicrcl.api" in graph["bicrcl"]  # for types
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_relative_and_late_imports_are_seen_and_none_is_made_by_name():
    assert {"bicrcl.images.dicom", "bicrcl.images.files"} <= dict(imports())["bicrcl.images"]
    for package, root in PACKAGES.items():
        for file in (root / package).rglob("*.py"):
            by_name = r"(resolve_name|import_module|__import__)\(f?.bicrcl"
            assert not re.search(by_name, file.read_text()), file


def test_each_part_imports_only_what_it_may():
    for module, used in imports():
        package, part, *_ = [*module.split("."), "api"]
        if part not in ("api", "cli"):
            parts = {name.split(".")[1] for name in used if name.startswith(f"{package}.")}
            assert parts <= {part, *MAY_IMPORT[package][part].split()}, module


@pytest.mark.parametrize(
    ("parts", "absent"),
    [
        (NO_PYTORCH, ["torch", "timm", "onnx"]),
        (["bicrcl.nn", "bicrcl.learning"], ["onnxruntime"]),
    ],
)
def test_parts_import_without_what_they_do_not_need(parts, absent):
    modules = [name for name, _ in imports() if any(f"{name}.".startswith(f"{p}.") for p in parts)]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    subprocess.run([sys.executable, "-c", f"{script}import {', '.join(modules)}"], check=True)


def folders(root):
    return {file.parent.relative_to(root).as_posix() for file in root.glob("*/*.py")}


def test_the_map_and_the_tests_have_the_folders_of_the_source():
    page = (ROOT / "docs" / "development.md").read_text().partition("## Map of the code")[2]
    parts = re.split(r"(?m)^(?:\w+/)?(bicrcl\w*)/.*", page.split("```")[1])[1:]
    drawn = {
        name: set(re.findall(r"(?m)^  (\w+)/", text))
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert drawn == {name: folders(root / name) for name, root in PACKAGES.items()}
    assert folders(ROOT / "tests") - {"export", "bench"} <= drawn["bicrcl"]
    for name in ("export", "bench"):
        assert folders(ROOT / "tests" / name) <= drawn[f"bicrcl_{name}"]


def test_no_test_imports_another():
    for file in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) [\w.]*(conftest|test_)", file.read_text()), (
            file
        )
