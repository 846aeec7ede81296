"""What a run covers, and what becomes of each cell's outputs. No kernel is involved."""

import json

import pytest

from cellblock.errors import InvalidRequest
from cellblock.models.notebooks import NotebookRun
from cellblock.notebook.document import Notebook, is_stale
from cellblock.notebook.plan import Plan

OLD = [{"name": "stdout", "output_type": "stream", "text": ["old"]}]
NEW = {"execution_count": 1, "outputs": [OLD[0] | {"text": ["new"]}]}


def notebook(*sources, **metadata):
    """A source may end in a comment that is the cell's tag."""
    cells = [
        {"cell_type": "code", "execution_count": 9, "outputs": OLD, "source": source}
        | {"metadata": {"tags": source.split(" # ")[1:]}}
        for source in sources
    ]
    whole = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return Notebook("a.ipynb", json.dumps(whole).encode())


def plan(notebook, **fields):
    return Plan(notebook, NotebookRun.of(path="a.ipynb", **fields))


def states(notebook):
    cells = map(notebook.cell, range(len(notebook)))
    return [
        "stale" if is_stale(cell) else cell["outputs"][0]["text"][0] if cell["outputs"] else "none"
        for cell in cells
    ]


@pytest.mark.parametrize(
    ("metadata", "language"),
    [
        ({"kernelspec": {"name": "ir", "language": "R"}}, "R"),
        ({"kernelspec": {"name": "ir"}, "language_info": {"name": "R"}}, "R"),
        ({"kernelspec": {"name": "julia-1.10"}}, "julia-1.10"),
        ({"kernelspec": {"language": "sage"}, "language_info": {"name": "python"}}, "sage"),
        ({"language_info": {"name": "polyglot-notebook"}}, "polyglot-notebook"),
        ({"kaggle": {"language": "r"}}, "r"),
        (
            {
                "application/vnd.databricks.v1+notebook": {"language": "sql"},
                "kernelspec": {"language": "python"},
            },
            "sql",
        ),
    ],
)
def test_a_notebook_in_another_language_is_refused(metadata, language):
    with pytest.raises(InvalidRequest, match=f"a notebook in {language}, and only Python"):
        plan(notebook("1", **metadata))


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"kernelspec": {"name": "iris-env"}},
        {"kernelspec": {"name": "bash", "language": "Python"}},
        {"kernelspec": {"language": ""}, "language_info": {"name": "pyspark"}},
        {"language_info": {"name": "plaintext"}},
        {"kernelspec": [], "language_info": {"name": 3}},
    ],
)
def test_a_notebook_that_names_no_other_language_is_python(metadata):
    assert plan(notebook("1", **metadata)).code == {0: "1"}


@pytest.mark.parametrize(
    ("fields", "indexes"),
    [
        ({}, [0, 1, 2]),
        ({"cell_index": 1}, [1]),
        ({"from_index": 1}, [1, 2]),
        ({"to_index": 1}, [0, 1]),
        ({"from_index": 2, "to_index": 2}, [2]),
    ],
)
def test_a_range_includes_both_its_ends(fields, indexes):
    assert list(plan(notebook("a", "b", "c"), **fields).code) == indexes


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"from_index": 2}, "valid range is 0-1"),
        ({"from_index": -1}, "valid range is 0-1"),
        ({"from_index": 1, "to_index": 0}, "should not come before"),
        ({"cell_index": 0, "to_index": 1}, "either one cell"),
        ({"parameters": {"a = 1; b": 2}}, "not a name"),
        ({"parameters": {"class": 2}}, "not a name"),
        ({"parameters": {"a": {1}}}, "only JSON values"),
        ({"parameters": {"a": float("nan")}}, "only JSON values"),
        ({"parameters": {"a": "\ud800"}}, "only JSON values"),
    ],
)
def test_a_bad_range_or_parameter_is_refused(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        plan(notebook("a", "b"), **fields)


@pytest.mark.parametrize(
    ("is_copy", "expected"),
    [
        (False, ["old", "none", "stale", "new", "stale"]),
        (True, ["none", "none", "stale", "new", "none"]),
    ],
)
def test_a_run_saves_no_old_output_as_its_own(is_copy, expected):
    cells = "before_the_range", "", "slow # skip-execution", "fails", "unreached"
    run = plan(notebook(*cells), from_index=1)
    run.fill({3: NEW}, is_copy=is_copy)
    assert states(run.notebook) == expected


def test_parameters_follow_their_defaults_and_replace_an_earlier_run_s():
    values = {"text": "'\"\n\\\x00é\n%rm x", "more": [None, True, 1.5, {"a": 10**30}]}
    cells = "old # injected-parameters", "a", "text = 1 # parameters", "b", "c"
    run = plan(notebook(*cells), parameters=values, from_index=4)
    assert list(run.code) == [2, 4] and run.code[4] == "c"
    exec(run.code[2], {}, assigned := {})
    assert assigned == values
    assert [(n.code, n.fields) for n in run.notices] == [("parameters_injected", {"cell": 2})]
    assert plan(notebook("a"), parameters=values).notices[-1].code == "no_parameters_cell"


def test_outputs_find_their_cells_in_a_file_that_was_edited_meanwhile():
    run = plan(notebook("a # parameters", "b", "c"), parameters={"a": 1})
    edited = notebook("inserted", "a # parameters", "b changed", "c")
    assert run.fill_edited(edited, {0: NEW, 1: NEW, 2: NEW}) == [2]
    assert states(edited) == ["old", "new", "new", "old", "stale"]
