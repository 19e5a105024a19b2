"""Turns runs into scores by dataset, gains over the baseline, and sign tests."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from experiments.latent.arms import ABLATIONS, BASELINE, LATENT

DATASET = ["setting", "dataset"]


def by_rounds(runs: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds for each dataset, arm and R, with the gain over the baseline in percent."""
    groups = runs.groupby([*DATASET, "metric", "arm", "rounds"], sort=False)
    table = groups.agg(
        score=("score", "mean"), score_sd=("score", "std"), validation=("validation", "mean")
    ).reset_index()
    base = table[table["arm"] == BASELINE].set_index(DATASET)["score"].rename("base")
    base = table.join(base, on=DATASET)["base"]
    sign = np.where(table["metric"] == "roc_auc", 1, -1)
    gain = 100 * sign * (table["score"] - base) / base
    return table.assign(gain=gain, gain_sd=100 * table["score_sd"] / base)


def chosen(table: pd.DataFrame) -> pd.DataFrame:
    """Each arm at the R with the lowest validation loss on that dataset."""
    best_first = table.sort_values("validation", kind="stable")
    return best_first.drop_duplicates([*DATASET, "arm"]).sort_index()


def wins(table: pd.DataFrame, ablation_rounds: int) -> pd.DataFrame:
    """Each arm against the baseline; and latent chain-of-thought against each other trained arm.

    Against an ablation it has the ablations' R, and otherwise the chosen one.
    """
    families = []
    for setting, rows in table[table["validation"].notna()].groupby("setting", sort=False):
        gains = chosen(rows).pivot_table("gain", "dataset", "arm", sort=False)
        is_fixed = (rows["arm"] == LATENT) & (rows["rounds"] == ablation_rounds)
        fixed = rows[is_fixed].set_index("dataset")["gain"]
        others = [arm for arm in gains if arm != BASELINE]
        leads = {(arm, BASELINE): gains[arm] for arm in others}
        rivals = {
            (LATENT, arm): (fixed if arm in ABLATIONS else gains[LATENT]) - gains[arm]
            for arm in others
            if arm != LATENT
        }
        for family in (leads, rivals):
            tests = pd.DataFrame(
                {"setting": setting, "arm": arm, "against": other, **sign_test(lead.dropna())}
                for (arm, other), lead in family.items()
            )
            families.append(tests.assign(p_holm=holm(tests["p"].to_numpy())))
    return pd.concat(families, ignore_index=True)


def sign_test(lead: pd.Series) -> dict[str, float]:
    """Two-sided, without the ties."""
    won, lost = int((lead > 0).sum()), int((lead < 0).sum())
    p = stats.binomtest(won, won + lost).pvalue if won + lost else 1.0
    gains = {"mean_gain": lead.mean(), "standard_error": lead.sem(), "median_gain": lead.median()}
    return {"wins": won, "losses": lost, **gains, "p": p}


def holm(p: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(1, adjusted)[np.argsort(order)]


def gain_by_rounds(table: pd.DataFrame) -> pd.DataFrame:
    """The paper's Figure 2: the mean gain over datasets, with R fixed."""
    groups = table[table["validation"].notna()].groupby(["setting", "arm", "rounds"], sort=False)
    return groups["gain"].agg(mean_gain="mean", standard_error="sem").reset_index()
