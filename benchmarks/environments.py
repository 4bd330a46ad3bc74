"""The workloads, and the interpreters that `make benchmarks` creates for them."""

import ast
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORKLOADS = ROOT / "benchmarks" / "workloads"
LOCATE = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


@dataclass(frozen=True)
class Row:
    """One `example_NAME()`, in a file whose `REWRITE` lists the packages to rewrite."""

    file: Path
    name: str
    packages: tuple[str, ...]

    @property
    def python(self):
        return str(ROOT / "build" / f"env-{self.file.parent.name}" / "bin" / "python")

    @property
    def example(self):
        return f"{self.file.name}:example_{self.name}"

    def create_project(self, directory):
        """Copy the row's file and its packages to `directory`, as a project."""
        shutil.copy(self.file, directory)
        Path(directory, "pyproject.toml").touch()
        for package in self.packages:
            origin = subprocess.check_output([self.python, "-c", LOCATE, package], text=True)
            shutil.copytree(Path(origin.strip()).parent, Path(directory, package))


def list_rows(workload):
    for file in sorted((WORKLOADS / workload).glob("*rows.py")):
        body = ast.parse(file.read_bytes()).body
        values = {ast.unparse(s.targets[0]): s.value for s in body if isinstance(s, ast.Assign)}
        for name in (s.name for s in body if isinstance(s, ast.FunctionDef)):
            if name.startswith("example_"):
                packages = tuple(ast.literal_eval(values["REWRITE"]))
                yield Row(file, name.removeprefix("example_"), packages)
