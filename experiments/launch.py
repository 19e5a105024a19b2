"""Pretrains a model, then scores it on real tables at each loop count.

    python -m experiments.launch --workdir=runs/quick
    python -m experiments.launch --config=experiments/configs/paper.py:baseline --workdir=runs/base

Running the same command again resumes the run.
"""

from pathlib import Path

from absl import flags

from experiments import command
from tabloop_jax import runtime
from tabloop_jax.errors import TabLoopError

read_config = command.define_config(str(Path(__file__).with_name("configs") / "quick.py"))
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for this run.", required=True)


def main() -> None:
    config = read_config()
    if not WORKDIR.value:
        raise TabLoopError("--workdir is empty")
    runtime.use_compile_cache()
    if config.tune_for_cpu:
        runtime.restart_with_huge_pages()
        runtime.tune_for_cpu(config.group_size)

    # These take seconds to import, so a bad flag is reported first.
    from experiments.report import report
    from tabloop_jax.data.datasets import find_datasets
    from tabloop_jax.train.trainer import train

    sources = find_datasets(config.sweep) if config.sweep else []
    train(config, WORKDIR.value)
    report(config, Path(WORKDIR.value), sources)
    print(f"\nThe checkpoints, metrics and plots are in {WORKDIR.value}")


if __name__ == "__main__":
    command.run(main)
