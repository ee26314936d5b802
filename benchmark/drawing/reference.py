"""The docs' reference for cleanrl_utils, from its signatures and docstrings. Nothing is imported."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "cleanrl_utils"
TOOLS = {"benchmark", "enjoy", "hns", "hub", "jobs", "new", "slurm", "spreadsheet"}  # commands, and their parts


def signature(node: ast.FunctionDef, method: bool) -> str:
    """The parameters' names and defaults."""
    arguments = copy.deepcopy(node.args)
    arguments.args = arguments.args[method:]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"({ast.unparse(arguments)})"


def entries(body: list[ast.stmt], owner: str = "") -> Iterator[tuple[str, str]]:
    """Each public function and class with its docstring, and those methods that have one."""
    for node in body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        text = ast.get_docstring(node) or ""
        if isinstance(node, ast.ClassDef):
            makers = [x for x in node.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"]
            yield node.name + "".join(signature(x, method=True) for x in makers), text
            yield from entries(node.body, f"{node.name}.")
        elif text or not owner:
            is_property = any("property" in ast.unparse(x) for x in node.decorator_list)
            yield owner + node.name + ("" if is_property else signature(node, method=bool(owner))), text


def reference() -> str:
    lines = ["# Reference", "", "What the scripts call in `cleanrl_utils`. This page is written from the docstrings."]
    paths = [
        *sorted(PACKAGE.glob("[!_]*.py")),
        PACKAGE / "compiling/__init__.py",
        PACKAGE / "envs/__init__.py",
        *sorted(PACKAGE.glob("envs/[!_]*.py")),
    ]
    for path in paths:
        name = ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        if name in TOOLS:
            continue
        module = ast.parse(path.read_text())
        lines += ["", f"## `{name}`", "", ast.get_docstring(module) or "", ""]
        for call, text in entries(module.body):
            lines.append(f"- `{call}`" + (f": {' '.join(text.split())}" if text else ""))
    return "\n".join(lines).replace("<", "&lt;") + "\n"
