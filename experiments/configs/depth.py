"""The settings of `python -m experiments.depth_scaling`, by study and size.

To add an arm, add its line here or in a copy of this file, and run the same command again.
"""

from dataclasses import replace

from experiments.configs import paper, quick
from experiments.depth.arms import Arm, Study, step_flops
from tabloop_jax.config import ComputeConfig, ModelConfig

MAIN_ARMS = {
    "baseline": Arm(blocks=12, continued=True),
    "tabloop": Arm(blocks=4, loops=3, spread=1, continued=True),
    "control": Arm(blocks=4),
    # "feedback": Arm(blocks=4, loops=3, feedback="mlp"),
    # "2x6": Arm(blocks=2, loops=6),
}
# Arms that differ only in their injection are compared with the one that adds.
INJECTION_ARMS = {
    "add": Arm(blocks=4, loops=3, spread=1),
    "none": Arm(blocks=4, loops=3, spread=1, injection="none"),
    "carry": Arm(blocks=4, loops=3, spread=1, injection="linear"),
    "add 2x2": Arm(blocks=2, loops=2),
    "none 2x2": Arm(blocks=2, loops=2, injection="none"),
    "add 1x12": Arm(blocks=1, loops=12),
    "none 1x12": Arm(blocks=1, loops=12, injection="none"),
}

SMALL = replace(quick.QUICK, steps=1200, eval_loops=4)
SMALL_STAGE_2 = replace(
    SMALL,
    model=replace(SMALL.model, loops=12),
    prior=replace(SMALL.prior, min_rows=320, max_rows=320, min_context=0.8, max_context=0.8),
    depth=paper.STAGE_2.depth,
    optim=replace(SMALL.optim, muon_lr=5e-4, adam_lr=5e-4),  # As in the paper, Muon's falls to 1/8.
    compute=ComputeConfig(),
    steps=120,
    heldout_tables=0,
)
# Of its injection study the paper gives the width, 128, and 1e17 FLOPs a run. The rest is ours.
NARROW = replace(
    paper.STAGE_1, model=ModelConfig(cell_width=32, column_heads=2, row_heads=2, icl_heads=4)
)
NARROW = replace(NARROW, steps=round(1e17 / step_flops(NARROW)))

STUDIES = {
    "paper": {
        "main": Study(paper.STAGE_1, MAIN_ARMS, paper.STAGE_2, curve_points=100),
        "injection": Study(NARROW, INJECTION_ARMS, heldout_tables=512, members=0),
    },
    "cpu": {
        "main": Study(
            SMALL,
            MAIN_ARMS,
            SMALL_STAGE_2,
            heldout_tables=512,
            members=2,
            folder_limits=(1, 256, 500),  # The longest context that these models train on.
        ),
        "injection": Study(SMALL, INJECTION_ARMS, heldout_tables=512, members=0),
    },
}
