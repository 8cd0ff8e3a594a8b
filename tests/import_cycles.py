"""Fails if sibling modules of a Rust crate import each other in a cycle: import_cycles.py CRATE_DIRECTORY...

A module's imports include those of its descendants. An item that a parent re-exports counts for the
module that defines it. Test code is exempt.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ModulePath = tuple[str, ...]

COMMENT_OR_STRING = re.compile(r'//[^\n]*|r(#+)".*?"\1|\'"\'|"(?:\\.|[^"\\])*"', re.DOTALL)
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\n(?:#\[.*\n)*(?:pub\S* )?mod \w+(?:;| \{\n(?s:.*?)^\})", re.MULTILINE)
MODULE_DECLARATION = re.compile(r"\bmod (\w+);")
USE_DECLARATION = re.compile(r"\buse ([^;]+);")
QUALIFIED_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


@dataclass
class Module:
    imports: list[ModulePath]
    # The paths of the names that its `use` declarations bring into scope.
    aliases: dict[str, ModulePath]


def expand_use_tree(tree: str) -> Iterator[ModulePath]:
    """Yields a::b and a::c for `a::{b, c}`."""
    prefixes: list[ModulePath] = [()]
    path: ModulePath = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ",}":
            if path:
                yield prefixes[-1] + path
            if token == "}":
                prefixes.pop()
        else:
            path += (token,)
            continue
        path = ()


def make_absolute(path: ModulePath, module: ModulePath, children: list[str]) -> ModulePath | None:
    """Returns None for a path in another crate."""
    if path[0] not in ["crate", "super", "self", *children]:
        return None
    for segment in path:
        if segment == "crate":
            module = ()
        elif segment == "super":
            module = module[:-1]
        elif segment != "self":
            module += (segment,)
    return module


def read_modules(file: Path, directory: Path, name: ModulePath) -> dict[ModulePath, Module]:
    """Reads the module in `file`, and its descendants in `directory`."""
    source = TEST_MODULE.sub("", COMMENT_OR_STRING.sub("", file.read_text()))
    children = MODULE_DECLARATION.findall(source)
    used = [path for tree in USE_DECLARATION.findall(source) for path in expand_use_tree(tree)]
    inline = [tuple(path.split("::")) for path in QUALIFIED_PATH.findall(USE_DECLARATION.sub("", source))]
    absolute = {path: target for path in used + inline if (target := make_absolute(path, name, children))}
    aliases = {absolute[path][-1]: absolute[path] for path in used if path in absolute}
    modules = {name: Module(list(absolute.values()), aliases)}
    for child in children:
        candidates = [directory / f"{child}.rs", directory / child / "mod.rs"]
        modules |= read_modules(next(filter(Path.exists, candidates)), directory / child, (*name, child))
    return modules


def find_defining_module(path: ModulePath, modules: dict[ModulePath, Module]) -> ModulePath:
    module: ModulePath = ()
    for segment in path:
        if (*module, segment) not in modules:
            alias = modules[module].aliases.get(segment)
            return find_defining_module(alias, modules) if alias and alias != (*module, segment) else module
        module += (segment,)
    return module


def find_cycle(crate: Path) -> list[ModulePath]:
    source_directory = crate / "src"
    root = next(filter(Path.exists, [source_directory / "lib.rs", source_directory / "main.rs"]))
    modules = read_modules(root, source_directory, ())
    dependencies: dict[ModulePath, set[ModulePath]] = defaultdict(set)
    for name, module in modules.items():
        for path in module.imports:
            target = find_defining_module(path, modules)
            depth = next((index for index, pair in enumerate(zip(name, target), 1) if pair[0] != pair[1]), None)
            if depth:
                dependencies[name[:depth]].add(target[:depth])
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def main() -> None:
    cycles = {crate: cycle for crate in sys.argv[1:] if (cycle := find_cycle(Path(crate)))}
    for crate, cycle in cycles.items():
        print(f"{crate} has an import cycle: {' -> '.join('::'.join(name) for name in cycle)}", file=sys.stderr)
    sys.exit(bool(cycles))


if __name__ == "__main__":
    main()
