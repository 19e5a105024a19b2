"""A study's saved results as tidy tables, and the paired differences that test its claims."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.depth.arms import Study
from experiments.depth.runs import CONTINUED, FINAL, FORMAT_VERSION, SUMMARY
from tabloop_jax.config import CLASSIFICATION
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.evaluation import comparison, elo
from tabloop_jax.evaluation.scores import METRICS

KEY = ["arm", "checkpoint", "loops"]


class Point(NamedTuple):
    """One arm's checkpoint, read at one depth."""

    arm: str
    checkpoint: str
    loops: int

    def __str__(self) -> str:
        return f"{self.arm} k={self.loops}" + f", {self.checkpoint}" * (self.checkpoint != FINAL)


@dataclass(frozen=True)
class Results:
    """Of the arms that have finished, with the seeds that all of those have, so all is paired."""

    study: Study
    runs: pd.DataFrame  # A row for each arm and seed.
    curves: pd.DataFrame
    heldout: pd.DataFrame
    real: pd.DataFrame  # Empty in a study without real tables.

    @classmethod
    def load(cls, study: Study, folder: Path) -> "Results":
        found = {
            arm: {int(path.parent.name[4:]) for path in (folder / arm).glob(f"seed*/{SUMMARY}")}
            for arm in study.arms
        }
        arms = [arm for arm in study.arms if found[arm]]
        seeds = sorted(set.intersection(*(found[arm] for arm in arms))) if arms else []
        if not seeds:
            raise TabLoopError(f"{folder} has no seed that all of its finished arms share")
        paths = {(arm, seed): folder / arm / f"seed{seed}" for arm in arms for seed in seeds}

        def read(name: str) -> pd.DataFrame:
            tables = {
                run: pd.read_csv(path / name, converters={"dataset": str})
                for run, path in paths.items()
            }
            return pd.concat(tables, names=["arm", "seed"]).reset_index(["arm", "seed"])

        runs = []
        for (arm, seed), path in paths.items():
            runs.append({"arm": arm, "seed": seed, **json.loads((path / SUMMARY).read_text())})
            check_version(path, runs[-1]["format_version"], FORMAT_VERSION)
        return cls(
            replace(study, arms={arm: study.arms[arm] for arm in arms}),
            pd.DataFrame(runs),
            read("curve.csv"),
            _shared(read("heldout.csv")),
            _shared(read("real.csv")) if study.members else pd.DataFrame(),
        )

    @functools.cached_property
    def means(self) -> pd.DataFrame:
        """For each point, the means over seeds and tables, and Elo with the first arm at 1,000."""
        means = self.heldout.groupby(KEY, sort=False)["log_loss"].mean(skipna=False)
        if self.real.empty:
            return means.to_frame("heldout_log_loss")
        by_dataset = self.real.groupby([*KEY, "dataset"], sort=False)[
            METRICS[CLASSIFICATION]
        ].mean()
        labels = {str(Point(*point)): point for point in means.index}
        games = self.real.assign(
            method=[str(Point(*point)) for point in self.real[KEY].to_numpy()],
            split=self.real["seed"].astype(str) + "/" + self.real["split"].astype(str),
        )
        anchor = str(self.default(next(iter(self.study.arms))))
        ratings = elo.ratings(comparison.errors(games), anchor).loc[list(labels)]
        real = by_dataset.groupby(KEY, sort=False).mean().join(ratings.set_axis(means.index))
        return means.to_frame("heldout_log_loss").join(real)

    def default(self, arm: str, checkpoint: str = FINAL) -> Point:
        """An arm at the depth at which it predicts by default."""
        loops, later = self.study.arms[arm].loops, self.study.stage_2
        if later and checkpoint == CONTINUED and loops > 1:
            loops = later.model.loops
        return Point(arm, checkpoint, loops)

    def differences(self, pairs: list[tuple[Point, Point]]) -> pd.DataFrame:
        """The first's score minus the second's.

        The interval is Student's, at 95%, over tables, with the seeds averaged. It leaves out what
        another seed would change, so the least and greatest difference within a seed follow it.
        """
        measures = [("heldout_log_loss", self.heldout, "log_loss")]
        measures += [
            (metric, self.real, metric) for metric in METRICS[CLASSIFICATION] if not self.real.empty
        ]
        rows = []
        for name, table, column in measures:
            scores = table.groupby([*KEY, "seed", "dataset"])[column].mean().sort_index()
            for a, b in pairs:
                lead = (scores.loc[a] - scores.loc[b]).unstack("seed").dropna()
                interval = comparison.paired_interval(lead.mean(axis=1).to_numpy())
                seeds = {"least_seed": lead.mean().min(), "greatest_seed": lead.mean().max()}
                names = {"first": str(a), "second": str(b), "measure": name}
                rows.append({**names, **interval, **seeds, "tables": len(lead)})
        return pd.DataFrame(rows)

    def depth_pairs(self) -> Iterator[tuple[Point, Point]]:
        """Each looped arm against each untied one, and against itself at other depths."""
        arms, deepest = self.study.arms, max(self.study.loops)
        untied = [name for name in arms if not arms[name].is_looped]
        yield from ((self.default(name), self.default(untied[0])) for name in untied[1:])
        for name in (name for name in arms if name not in untied):
            own = self.default(name)
            yield from ((own, self.default(other)) for other in untied)
            alike = (other for other in untied if arms[other].blocks == arms[name].blocks)
            if 1 in self.study.loops:
                yield from ((own._replace(loops=1), self.default(other)) for other in alike)
            yield own._replace(loops=deepest), own
            if arms[name].continued:
                later = self.default(name, CONTINUED)
                yield later._replace(checkpoint=FINAL), own
                yield later, later._replace(loops=own.loops)
                yield later._replace(loops=own.loops), own
                rivals = (other for other in untied if arms[other].continued)
                yield from ((later, self.default(other, CONTINUED)) for other in rivals)

    def injection_pairs(self) -> Iterator[tuple[Point, Point]]:
        """Each arm against the one that differs from it only by adding X0."""
        adding = {arm: name for name, arm in self.study.arms.items() if arm.injection == "add"}
        for name, arm in self.study.arms.items():
            if arm.injection != "add" and (twin := adding.get(replace(arm, injection="add"))):
                yield self.default(name), self.default(twin)

    def models(self) -> pd.DataFrame:
        """The paper's Table 2."""
        table = self.runs.groupby("arm", sort=False)[["parameters", "steps", "flops"]].mean()
        arms = [self.study.arms[name] for name in table.index]
        columns = {
            "blocks": [f"{arm.blocks} {'tied' if arm.is_looped else 'untied'}" for arm in arms],
            "parameters": table["parameters"].astype(int),
            "mean_applications": [arm.blocks * arm.loops for arm in arms],
            "flops_a_step": table["flops"] / table["steps"],
            "steps": table["steps"].astype(int),
            "flops": table["flops"],
        }
        return pd.DataFrame(columns).reset_index()

    def inference_costs(self) -> pd.DataFrame:
        """The paper's Table 5: the in-context stage alone, against the first arm."""
        table = self.heldout.loc[self.heldout["checkpoint"] == FINAL, ["arm", "loops"]]
        table = table.drop_duplicates()
        blocks = np.array([self.study.arms[name].blocks for name in table["arm"]])
        first, applications = next(iter(self.study.arms.values())), blocks * table["loops"]
        percent = (100 * applications / (first.blocks * first.loops)).round().astype(int)
        return table.assign(applications=applications, percent_of_first_arm=percent)


def _shared(scores: pd.DataFrame) -> pd.DataFrame:
    """The datasets that every run has scored, in as many splits, at all of its points."""
    sizes = scores.groupby([*KEY, "seed", "dataset"]).size().unstack("dataset")
    whole = sizes.columns[sizes.notna().all() & (sizes.nunique() == 1)]
    if whole.empty:
        raise TabLoopError("the runs share no dataset: score them all with the same --data")
    return scores[scores["dataset"].isin(whole)].reset_index(drop=True)
