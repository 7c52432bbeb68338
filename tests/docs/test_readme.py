"""What a reader is shown is what runs."""

import ast
import operator
import re
import sys
from dataclasses import replace

import pytest
from conftest import ROOT, make_arrays

import activity_reg
import common
import reg_shortcomings

README = (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("script", "flags", "block_index"),
    [
        (reg_shortcomings, "--experiment figure2 --setting disjoint --method ewc --seeds 0", 0),
        (activity_reg, "--method sar", 1),
    ],
)
def test_the_readme_s_code_gives_the_command_s_result(script, flags, block_index, monkeypatch, no_figures):
    """The protocol is complete, and only the data is small."""
    data = common.make_dataset(*make_arrays(10, (16, 16), 21, 2).values())
    for name in common.FELLOWSHIP.datasets:
        for module in (common, reg_shortcomings):
            monkeypatch.setitem(module.DATASETS, name, lambda directory: data)
    monkeypatch.setattr(common, "bundled", lambda name: data)
    (record,) = script.run(f"{flags} --device cpu")
    exec(re.findall(r"```python\n(.*?)```", README, re.DOTALL)[block_index], names := {})
    assert replace(names["result"], seconds=0) == replace(record.result, seconds=0)


def test_each_name_on_a_reading_path_is_defined_in_the_file_that_the_readme_names():
    entries = re.findall(r"^\| \d \| [^|]*`([\w.]+)` \| \[?(\w+)\.py", README, re.MULTILINE)
    assert entries
    for name, module in entries:
        assert operator.attrgetter(name)(sys.modules[module])
        definition = rf"^\s*(def |class )?{name.rpartition('.')[2]}( = |\()"
        assert re.search(definition, (ROOT / f"{module}.py").read_text(), re.MULTILINE), name


def list_documented_units(package):
    names = re.findall(r"^    (\w+)  ", (ROOT / package / "__init__.py").read_text(), re.MULTILINE)
    assert set(names) == {path.stem for path in (ROOT / package).glob("[a-z]*")}
    return [f"{package}.{name}" for name in names]


def test_each_unit_imports_only_those_before_it():
    order = [
        *list_documented_units("cl_utils"),
        "common",
        *list_documented_units("runs"),
        "activity_reg",
        "reg_shortcomings",
    ]
    for index, unit in enumerate(order):
        path = ROOT / unit.replace(".", "/")
        imported = set()
        for file in path.glob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported |= {f"{node.module}.{alias.name}" for alias in node.names} | {node.module}
        assert not {".".join(name.split(".")[:2]) for name in imported} & set(order[index + 1 :]), unit
