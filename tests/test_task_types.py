"""The interface of the task types, and the rule that only `vitimm_core.tasks` branches on them."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from pytest import approx
from synthetic_results import TASK_KINDS, make_task, sample_logits_and_targets

import vitimm_core
from vitimm_core.tasks import Task
from vitimm_core.tasks.base import TASK_TYPES

CORE_DIRECTORY = Path(vitimm_core.__file__).parent
# Other objects, such as studies, series and dtypes, also have a `kind`.
KIND_EXPRESSION = re.compile(r"(task|calibration)\w*\.kind|\blabel_kind\b")
TYPE_IDENTIFIER = re.compile(
    r"(Binary|Multilabel|Multiclass|Regression|Classification)Task|TASK_TYPES"
    r"|(is_)?(regression|classification|multi_?label|multi_?class)|is_risk"
)
TEMPLATE_BRANCH = re.compile(
    rf"{KIND_EXPRESSION.pattern}|\b({TYPE_IDENTIFIER.pattern})\b|[\"']({'|'.join(TASK_KINDS)})[\"']"
)


def list_tested_expressions(node):
    """Return the expressions by which `node` selects a branch or an entry."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Match():
            return [node.subject]
        case ast.MatchValue():
            return [node.value]
        case ast.Subscript() if not ast.unparse(node.value).endswith("Literal"):
            return [node.slice]
        case ast.Dict():
            return [key for key in node.keys if key]
        case ast.Call(func=ast.Attribute(attr="get" | "startswith" | "endswith")):
            return [node.func.value, *node.args[:1]]
    return []


def is_type_branch(node):
    for expression in list_tested_expressions(node):
        for element in expression.elts if isinstance(expression, ast.Tuple | ast.List | ast.Set) else [expression]:
            if isinstance(element, ast.Constant) and element.value in TASK_KINDS:
                return True
            if isinstance(element, ast.Attribute | ast.Name) and KIND_EXPRESSION.search(ast.unparse(element)):
                return True
    identifiers = (getattr(node, field, None) for field in ("id", "attr", "arg", "name"))
    return any(isinstance(identifier, str) and TYPE_IDENTIFIER.fullmatch(identifier) for identifier in identifiers)


def find_type_branches(source):
    """Return the numbers of the lines of Python `source` that depend on which type a task has."""
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_type_branch(node)})


@pytest.mark.parametrize(
    "source",
    [
        "scale = 1 if spec.task.kind == other else 100",
        "scale = 1 if kind in ('binary', 'multilabel') else 100",
        "loss = LOSSES[self.task.kind]",
        "loss = LOSSES.get(run.calibration.kind)",
        "losses = {'regression': mse}",
        "match kind:\n case 'multiclass': pass",
        "from vitimm_core.tasks.binary import BinaryTask",
        "isinstance(task, classification.ClassificationTask)",
        "def fit(is_regression): pass",
        "fit(regression=True)",
    ],
)
def test_search_detects_each_form_of_branch(source):
    assert find_type_branches(source)


def test_search_allows_storing_the_kind_and_testing_other_kinds():
    assert not find_type_branches("record = {'kind': task.kind, 'is_ecg': study.kind == 'ecg'}")


def test_no_code_outside_tasks_branches_on_the_task_type():
    paths = [path for path in CORE_DIRECTORY.rglob("*.py") if CORE_DIRECTORY / "tasks" not in path.parents]
    branches = [f"{path}:{line}" for path in paths for line in find_type_branches(path.read_text("utf-8"))]
    assert paths and branches == []


def test_no_template_branches_on_the_task_type():
    tags = [
        (path.name, tag)
        for path in CORE_DIRECTORY.rglob("*.html")
        for tag in re.findall(r"{[{%].*?[%}]}", path.read_text("utf-8"), re.DOTALL)
    ]
    assert tags and [(name, tag) for name, tag in tags if TEMPLATE_BRANCH.search(tag)] == []


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_stored_task_is_restored_as_its_type(kind):
    task = make_task(kind)
    assert list(task.model_dump()) == ["kind", "columns", "classes", "encodings"]
    for restored in (Task.model_validate_json(task.model_dump_json()), pickle.loads(pickle.dumps(task))):
        assert type(restored) is TASK_TYPES[kind] and restored == task


def test_unknown_kind_is_rejected():
    with pytest.raises(ValidationError, match="kind is 'survival'"):
        Task.model_validate({"kind": "survival", "columns": ["death"]})


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_torch_loss_agrees_with_numpy_loss(kind):
    task = make_task(kind)
    logits, targets = sample_logits_and_targets(task, 50)
    targets[:10] = np.nan
    member_logits = torch.tensor(np.stack([logits, logits]))
    batch_loss = task.compute_batch_loss(member_logits, torch.tensor(targets), torch.tensor(1.0))
    factor = 0.5 if kind == "regression" else 1
    assert batch_loss.item() / 40 == approx(factor * task.compute_loss(logits, targets))


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_torch_links_agree_with_numpy_links(kind):
    task = make_task(kind)
    logits, _ = sample_logits_and_targets(task, 50)
    scores = task.convert_to_scores(logits)
    assert task.convert_to_scores(task.convert_to_logits(scores)) == approx(scores)
    assert task.convert_tensor_to_scores(torch.tensor(logits)).numpy() == approx(scores)
    assert task.combine_output_tensor(torch.tensor(logits)).numpy() == approx(task.combine_output_logits(logits))
