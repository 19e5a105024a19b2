import dataclasses
import json

import pytest

from experiments.configs import ARMS, bundled, h100, paper, quick, smoke
from tabloop_jax import TabLoopError, TrainConfig
from tabloop_jax.config import from_dict


def paper_config(arm, stage):
    values = paper.get_config(f"{arm}_stage{stage}").to_dict()
    return from_dict(TrainConfig, {**values, "init_from": "before" * (stage > 1)})


@pytest.mark.parametrize("arm", ARMS[:3])
@pytest.mark.parametrize(
    ("stage", "rows", "context", "rates", "warmup", "clip", "steps", "interval"),
    [
        (1, (1024, 1024), (0.3, 0.9), (8e-4, 1e-4), 10_000, 10, 500_000, 5000),
        (2, (400, 10_240), (0.8, 0.8), (1e-4, 1e-4), 800, 10, 40_000, 1000),
        (3, (400, 60_000), (0.8, 0.8), (2e-5, 2e-5), 200, 1, 10_000, 250),
    ],
)
def test_the_paper_recipes_are_table_6(
    arm, stage, rows, context, rates, warmup, clip, steps, interval
):
    config = paper_config(arm, stage)
    model, prior, optim, depth = config.model, config.prior, config.optim, config.depth
    assert (config.stage, config.batch_size, config.group_size) == (stage, 64, 8)
    assert config.steps == (660_000 if (arm, stage) == ("control", 1) else steps)
    assert (config.checkpoint_every, config.heldout_tables) == (interval, 1024)
    assert ((prior.min_rows, prior.max_rows), (prior.min_context, prior.max_context)) == (
        rows,
        context,
    )
    assert (prior.min_columns, prior.max_columns, prior.max_classes, prior.max_nodes) == (
        2,
        100,
        10,
        32,
    )
    assert ((optim.muon_lr, optim.adam_lr), optim.clip_norm, optim.weight_decay) == (
        rates,
        clip,
        0.1,
    )
    assert optim.muon_momentum == optim.adam_b1 == optim.adam_b2 == 0.95
    assert round(optim.warmup_fraction * config.steps) == warmup
    assert (config.compute.dtype, config.compute.remat_rows) == ("bfloat16", 20_000)
    assert (model.icl_width, model.icl_heads, model.zero_init) == (512, 8, True)
    assert model.icl_blocks == (12 if arm == "baseline" else 4)
    depths = (
        model.injection,
        model.loops,
        depth.sampler,
        depth.min_loops,
        depth.max_loops,
        depth.consistency_weight,
    )
    if arm != "tabloop":
        assert depths == ("none", 1, "uniform", 1, 1, 0)
    elif stage == 1:
        assert depths == ("add", 3, "uniform", 2, 4, 0)
    else:
        assert depths == ("add", 12, "poisson", 2, 32, 1)
        assert (depth.poisson_mean, depth.backprop_loops) == (10, 8)


@pytest.mark.parametrize("recipe", [paper, quick, smoke, bundled, h100])
def test_recipes_survive_json(recipe):
    config = from_dict(TrainConfig, recipe.get_config("baseline").to_dict())
    assert from_dict(TrainConfig, json.loads(json.dumps(dataclasses.asdict(config)))) == config
    with pytest.raises(TabLoopError, match="unknown variant 'stage9'"):
        recipe.get_config("stage9")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"prior": {"max_colums": 3}}, "unknown config key prior.max_colums"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 1.5}, "steps must be of type int"),
        ({"batch_size": 12}, "batch_size must be a multiple"),
        ({"stage": 2}, "init_from must be"),
        ({"model": {"icl_heads": 7}}, "model.icl_heads"),
        ({"model": {"injection": "sum"}}, "model.injection"),
        ({"optim": {"muon_lr": float("nan")}}, "optim.muon_lr"),
        ({"optim": {"clip_norm": 0}}, "optim.clip_norm"),
        ({"prior": {"max_context": 1.0}}, "prior.max_context"),
        ({"prior": {"min_rows": 2000}}, "prior.max_rows"),
        ({"prior": {"channel_buckets": [[32, 32]]}}, "prior.channel_buckets"),
        ({"depth": {"min_loops": 5}}, "depth.max_loops"),
        ({"compute": {"dtype": "float16"}}, "compute.dtype"),
    ],
)
def test_bad_settings_fail_by_name(values, named):
    with pytest.raises(TabLoopError, match=named):
        from_dict(TrainConfig, values)


@pytest.mark.parametrize("arm", ARMS)
def test_every_arm_has_a_regression_recipe(arm):
    config = from_dict(TrainConfig, paper.get_config(f"{arm}_regression").to_dict())
    usual = paper_config(arm, 1)
    assert config.model == dataclasses.replace(usual.model, task="regression")
    assert (config.steps, config.sweep, config.model.outputs) == (usual.steps, "diabetes", 999)


def test_feedback_trains_at_one_depth():
    config = paper_config("feedback", 1)
    with pytest.raises(TabLoopError, match="one depth"):
        dataclasses.replace(config, depth=TrainConfig().depth)


def test_regression_may_have_fewer_stages():
    assert bundled.get_config("regression_stage3").steps == bundled.REGRESSION_STAGES[2].steps
    assert bundled.get_config("stage4").steps == bundled.STAGES[3].steps
    with pytest.raises(TabLoopError, match="to _stage3"):
        bundled.get_config("regression_stage4")
