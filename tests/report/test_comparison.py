import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import roc_auc_score
from synthetic_results import TASK_KINDS, make_run_predictions

from vitimm_core.errors import UserError
from vitimm_core.report.comparison import write_comparison
from vitimm_core.storage.csv import read_csv


def select_rows(run, rows, **changes):
    return replace(run, stays=run.stays.iloc[rows], targets=run.targets[rows], scores=run.scores[rows], **changes)


def test_each_task_has_its_own_columns_and_tests(tmp_path):
    runs = [
        make_run_predictions(f"{model}-{kind}", kind, noise_std, model=model)
        for kind in ("binary", "multilabel")
        for model, noise_std in {"vitimm": 0, "trees": 1, "metra": 3}.items()
    ]
    summary = write_comparison(runs, tmp_path)
    assert summary["auroc"].tolist() == approx([roc_auc_score(run.targets, run.scores) for run in runs])
    table = read_csv(tmp_path / "table1.csv")
    assert table["Model"].tolist() == ["vitimm", "trees", "metra"]
    assert [*table["death: AUROC"], *table["3 labels: AUROC"]] == approx(summary["auroc"], abs=1e-5)
    tests = read_csv(tmp_path / "task1_auroc_tests.csv")
    assert len(tests) == 3 and (tests["First less second"] > 0).all()
    assert tests["DeLong p, Holm"].min() == approx(3 * tests["DeLong p"].min(), rel=1e-4, abs=0)
    assert len(read_csv(tmp_path / "task2_auroc_by_output.csv")) == 3
    assert "does not show that either model is better" in (tmp_path / "compare.html").read_text("utf-8")


@pytest.mark.parametrize("kind", TASK_KINDS)
@pytest.mark.parametrize("stay_count", [3, 100])
def test_stays_are_paired_by_id_and_duplicate_run_names_are_numbered(kind, stay_count, tmp_path):
    run = make_run_predictions("run", kind, stay_count=stay_count)
    summary = write_comparison([run, select_rows(run, slice(None, None, -1))], tmp_path)
    assert summary["run"].tolist() == ["run (1)", "run (2)"]
    assert summary.iloc[0, 1:].equals(summary.iloc[1, 1:])


def test_labels_are_paired_by_name(tmp_path):
    run = make_run_predictions("run", "multilabel")
    reordered = replace(
        run,
        task=run.task.model_copy(update={"columns": run.task.columns[::-1]}),
        calibration=run.calibration.model_copy(update={"thresholds": run.calibration.thresholds[::-1]}),
        targets=run.targets[:, ::-1],
        scores=run.scores[:, ::-1],
    )
    assert write_comparison([run, reordered], tmp_path)["balanced_accuracy"].nunique() == 1


@pytest.mark.parametrize("kind", ["binary", "multilabel"])
def test_different_stays_are_refused_before_any_file_is_written(kind, tmp_path):
    runs = [
        select_rows(make_run_predictions("a"), slice(300)),
        select_rows(make_run_predictions("b", kind), slice(200, 400)),
    ]
    with pytest.raises(UserError, match="different stays: a on 300 and b on 200, with 100 in common"):
        write_comparison(runs, tmp_path)
    assert not any(tmp_path.iterdir())


def test_different_labels_are_refused(tmp_path):
    other = make_run_predictions("b")
    other.targets[:7] = 1 - other.targets[:7]
    with pytest.raises(UserError, match="different labels for 7 of"):
        write_comparison([make_run_predictions("a"), other], tmp_path)


def has_latex():
    packages = ["kpsewhich", "booktabs.sty", "adjustbox.sty"]
    return shutil.which("pdflatex") and not subprocess.run(packages, capture_output=True).returncode


@pytest.mark.skipif(not has_latex(), reason="needs pdflatex, with booktabs and adjustbox")
def test_latex_tables_compile_with_special_characters_in_run_names(tmp_path):
    write_comparison(
        [make_run_predictions("β Müller SpO₂≥9 µ°"), make_run_predictions("[a]_#~{ \\input{b} $^&%")], tmp_path
    )
    tables = "".join(path.read_text("utf-8") for path in sorted(tmp_path.glob("*.tex")))
    paper = r"\documentclass{article}\usepackage{booktabs,adjustbox}\begin{document}%s\end{document}"
    (tmp_path / "paper.tex").write_text(paper % tables, "utf-8")
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").stat().st_size


def test_comparison_removes_the_previous_tables(tmp_path):
    write_comparison([make_run_predictions("a"), make_run_predictions("b")], tmp_path)
    (tmp_path / "notes.txt").touch()
    write_comparison([make_run_predictions("c", "regression"), make_run_predictions("d", "regression")], tmp_path)
    assert (list(tmp_path.glob("*auroc*")), (tmp_path / "notes.txt").exists()) == ([], True)


def test_names_are_escaped_and_notices_appear_in_every_file(tmp_path):
    unusual = replace(make_run_predictions("a_&%"), model="[x]\n\\input{y}<b>", notices=["It read discharge codes."])
    write_comparison([unusual, make_run_predictions("b")], tmp_path)
    assert r"{[}x{]} \textbackslash{}input\{y\}\textless{}b\textgreater{} & clinical & a\_\&\% &" in (
        tmp_path / "table1.tex"
    ).read_text("utf-8")
    assert "y}&lt;b&gt;" in (tmp_path / "compare.html").read_text("utf-8")
    assert all("It read discharge codes" in path.read_text("utf-8") for path in tmp_path.iterdir())


def stack_runs(runs, column, values):
    """Return one run that has the rows of each of `runs`, with one of `values` in `column`."""
    stays = pd.concat([run.stays.assign(**{column: value}) for run, value in zip(runs, values, strict=True)])
    arrays = {name: np.concatenate([getattr(run, name) for run in runs]) for name in ("targets", "scores")}
    return replace(runs[0], stays=stays, **arrays)


def test_the_settings_that_differ_and_the_validation_metrics_are_shown(tmp_path):
    runs = [make_run_predictions(name, noise_std=1) for name in "ab"]
    for seed, run in enumerate(runs):
        run.settings = {"seed": seed, "epochs": 3, "workers": seed, "chart.style": ["<i>", "lines"][seed]}
        run.validation = select_rows(run, slice(200))
    summary = write_comparison(runs, tmp_path)
    assert summary["settings"].tolist() == ["seed=0; chart.style=<i>", "seed=1; chart.style=lines"]
    assert summary["val_auroc"].tolist() == approx([roc_auc_score(run.targets[:200], run.scores[:200]) for run in runs])
    page = (tmp_path / "compare.html").read_text("utf-8")
    assert all(text in page for text in ("rests on one seed", "&lt;i&gt;", f"{summary['val_auroc'][0]:.3f}"))


def test_the_variation_between_seeds_is_counted(tmp_path):
    """One seed of each setting is much worse than the others, and the first seeds differ significantly."""
    first, second = (
        [make_run_predictions(f"{name}{seed}", noise_std=std, stay_count=2000) for seed, std in enumerate(stds)]
        for name, stds in {"a": (0.2, 0.3, 1.5), "b": (3, 0.3, 1.5)}.items()
    )
    write_comparison([first[0], second[0]], tmp_path)
    assert read_csv(tmp_path / "task1_auroc_tests.csv")["Bootstrap p"][0] < 1e-6
    summary = write_comparison([*(stack_runs(runs, "seed", range(3)) for runs in (first, second)), first[1]], tmp_path)
    assert (summary["seeds"].tolist(), summary["stays"].tolist()) == ([3, 3, 1], [2000] * 3)
    assert (read_csv(tmp_path / "task1_auroc_tests.csv")["Bootstrap p"] > 0.05).all()
    assert "a1 rests on one seed" in (tmp_path / "compare.html").read_text("utf-8")


def test_samples_are_paired_by_stay_and_hour(tmp_path):
    early, late = make_run_predictions("a", noise_std=1), make_run_predictions("b")
    run = stack_runs([early, replace(late, targets=1 - late.targets)], "hours", [6.0, 12.0])
    summary = write_comparison([run, select_rows(run, slice(None, None, -1))], tmp_path)
    assert (summary["stays"][0], summary["samples"][0]) == (400, 800)
    assert read_csv(tmp_path / "task1_t_tests.csv")["t-test p"][0] == 1
    with pytest.raises(UserError, match="different cut-offs"):
        write_comparison([run, stack_runs([early, late], "hours", [6.0, 18.0])], tmp_path)
