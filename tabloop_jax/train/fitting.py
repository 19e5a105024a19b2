"""Fits weights to one dataset, with early stopping: fine-tuning, or training from scratch."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float
from tqdm import tqdm

from tabloop_jax import compiling
from tabloop_jax.config import FitConfig
from tabloop_jax.model import Params

# Of the parameters and a batch. Equal ones, such as frozen dataclasses, share their compilations.
Loss = Callable[[Params, Any], Float[Array, ""]]

_WARMUP_SHARE = 0.1
UNTRAINED = "no training step helped on the held-out part, so the weights are still random"
_LEAST_GAIN = 1e-3  # As a share of the best validation loss so far.
_DIRECTION = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


class Fitted(NamedTuple):
    params: Params  # In host memory.
    best_step: int  # Zero if nothing was gained, and `params` are the original ones.
    losses: dict[int, float]  # On the validation data, by step.

    def __str__(self) -> str:
        before, best, steps = self.losses[0], self.losses[self.best_step], max(self.losses)
        if not self.best_step:
            return f"{steps} steps did not lower the held-out loss, so the weights are unchanged"
        return f"the held-out loss fell from {before:.4f} to {best:.4f} by step {self.best_step}"


def learning_rate(step: int, config: FitConfig) -> float:
    """A linear warm-up, then a cosine down to zero. Steps count from one."""
    warmup = _WARMUP_SHARE * config.steps
    cosine = 0.5 + 0.5 * math.cos(math.pi * (step - 1 - warmup) / (config.steps - warmup))
    return config.learning_rate * min(step / warmup, cosine)


@functools.partial(compiling.jit, static_argnums=0)
def _gradient(loss: Loss, params: Params, batch: Any) -> Params:
    return jax.grad(loss)(params, batch)


@functools.partial(compiling.jit, donate_argnums=(0, 1))
def _adamw(
    params: Params, state: Any, gradients: list[Params], rate: ArrayLike, decay: ArrayLike
) -> tuple[Params, Any]:
    mean = jax.tree.map(lambda *parts: sum(parts) / len(parts), *gradients)
    direction, state = _DIRECTION.update(mean, state)
    return jax.tree.map(lambda p, d: p - rate * (d + decay * p), params, direction), state


def _submit(pool: Executor, function: Callable, *inputs: Any) -> Future:
    """Runs on the caller's default device, which another thread does not inherit."""
    device = jax.config.values["jax_default_device"]

    def call() -> Any:
        with jax.default_device(device):
            return jax.block_until_ready(function(*inputs))

    return pool.submit(call)


def gradients_in_threads(
    pool: Executor, loss: Loss, params: Params, parts: Sequence[Any]
) -> list[Params]:
    """A CPU's cores do more for a part of the batch each than for the whole batch together."""
    futures = [_submit(pool, _gradient, loss, params, part) for part in parts]
    return [future.result() for future in futures]


def fit_weights(
    loss: Loss,
    params: Params,
    draw_parts: Callable[[np.random.Generator], Sequence[Any]],
    validate: Callable[[Params], float],
    config: FitConfig,
    seed: int,
    progress: bool = False,
) -> Fitted:
    """Returns the weights that validated best. Ones that are not finite never do.

    A step follows the mean loss of the parts that it draws, which run at the same time.
    """
    compiling.make_room()
    steps = grain.MapDataset.range(config.steps)
    batches = steps.map(lambda step: draw_parts(np.random.default_rng([seed, step])))
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    zeros = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(_DIRECTION.init, params)
    )
    live, state = jax.device_put(jax.tree.map(np.array, (params, zeros)))
    losses: dict[int, float] = {}
    best = Fitted(params, 0, losses)
    bar = tqdm(desc="training", total=config.steps, leave=False, disable=not progress)
    with bar, ThreadPoolExecutor(config.members + 1) as pool:
        untrained = _submit(pool, validate, live)  # It compiles while the first gradient does.
        for step, parts in enumerate(batches.to_iter_dataset(ahead), start=1):
            gradients = gradients_in_threads(pool, loss, live, parts)
            losses[0] = untrained.result()
            rates = learning_rate(step, config), config.weight_decay
            live, state = _adamw(live, state, gradients, *rates)
            del gradients
            bar.update()
            if step % config.validate_every and step < config.steps:
                continue
            losses[step] = validate(live)
            if losses[step] < (1 - _LEAST_GAIN) * losses[best.best_step]:
                best = Fitted(jax.tree.map(np.array, live), step, losses)
            bar.set_postfix(held_out=losses[step], best=losses[best.best_step])
            if step - best.best_step >= config.patience * config.validate_every:
                break
    return best
