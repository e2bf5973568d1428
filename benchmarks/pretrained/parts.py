"""The tables of each part of the benchmark."""

from collections.abc import Sequence

from benchmarks.pretrained import eicu, physionet2012, physionet2019
from benchmarks.pretrained.experiment import Experiment
from benchmarks.pretrained.tables import Row, Table

_TITLES = {
    "apache": "APACHE IVa",
    "lightgbm": "LightGBM",
    "carried-trees": "Carried-over trees' risk of death, with no labels",
    "icu-mortality": "`icu-mortality`, with no labels",
    "pretrained": "Ours, pretrained",
    "scratch": "Ours, from scratch",
    "init": "Ours, from the weights of `--init`",
    "trees": "Our trees",
    "ensemble": "The ensemble of ours and our trees",
    "noise": "Ours, with a chart of pure noise too",
    "half": "Half of the variables",
    "halves": "Both halves, as two modalities",
    "masked": "Both halves, with the second masked at prediction",
}


def list_rows(experiments: Sequence[Experiment], *models: str) -> list[Row]:
    return [Row(_TITLES[model], model, experiments) for model in models]


def list_mortality_tables() -> list[Table]:
    experiments = {count: [eicu.get_experiment("mortality", count)] for count in (100, 300, eicu.ALL_LABELS)}
    all_labels, carried = experiments[eicu.ALL_LABELS], ("icu-mortality", "carried-trees")
    return [
        Table("Death in hospital on eICU, with no labels", list_rows(all_labels, *carried), is_pooled=True),
        Table("The same, on the stays with APACHE IVa", list_rows(all_labels, *carried, "apache"), is_pooled=True),
        *(
            Table(
                f"Death in hospital on eICU, with {count:,} labels",
                list_rows(experiments[count], "pretrained", "scratch", "lightgbm") + list_rows(all_labels, *carried),
            )
            for count in experiments
        ),
    ]


def build_outcome_table(title: str, outcomes: Sequence[str]) -> Table:
    few_labels, all_labels = (
        [eicu.get_experiment(name, count) for name in outcomes] for count in (300, eicu.ALL_LABELS)
    )
    rows = [
        *list_rows(few_labels, "pretrained", "scratch", "lightgbm"),
        Row("LightGBM, with all labels", "lightgbm", all_labels),
        *list_rows(all_labels, "icu-mortality", "carried-trees"),
    ]
    return Table(f"eICU, with 300 labels. {title}", rows)


PARTS: dict[str, list[Table]] = {
    "mortality": list_mortality_tables(),
    "outcomes": [
        *(build_outcome_table(title, [name]) for name, title in eicu.UNSEEN_OUTCOMES.items()),
        build_outcome_table("The mean over those outcomes", list(eicu.UNSEEN_OUTCOMES)),
    ],
    "physionet2012": [
        Table(
            "PhysioNet 2012's published splits",
            list_rows([physionet2012.PUBLISHED], "pretrained", "init", "scratch", "trees", "ensemble", "lightgbm"),
        )
    ],
    "sepsis": [
        Table(
            "Hourly sepsis on PhysioNet 2019",
            list_rows([physionet2019.SEPSIS], "pretrained", "scratch", "trees", "lightgbm"),
        )
    ],
    "small-cohorts": [
        Table(
            f"PhysioNet 2012, with {count:,} training stays",
            list_rows([experiment], "pretrained", "scratch", "trees", "lightgbm"),
        )
        for count, experiment in physionet2012.SMALL_COHORTS.items()
    ],
    "fusion": [
        Table(
            "Fusion on PhysioNet 2012, with 3,000 training stays",
            list_rows([physionet2012.SMALL_COHORTS[3000]], "pretrained", "noise", "half", "halves", "masked"),
        )
    ],
    "time": [
        Table(
            "The whole of `vitimm train` on PhysioNet 2012, with about 300 stays for training and validation",
            list_rows([physionet2012.TIMED], "pretrained", "scratch", "trees"),
        )
    ],
}
