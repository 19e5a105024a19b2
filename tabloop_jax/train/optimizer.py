"""Muon for the blocks' matrices, AdamW for the rest, and the schedule that they share."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from tabloop_jax.config import OptimConfig
from tabloop_jax.model import Params

# QASSMax must stay on AdamW: under Muon its multiplier runs away, and training diverges.
MUON_PARAMETERS = (
    "qkv_kernel",
    "attention_output/kernel",
    "ffn/hidden/kernel",
    "ffn/output/kernel",
    "decoder/hidden/kernel",
    "mlp/hidden/kernel",
    "mlp/output/kernel",
)
_STATE_FIELDS = ("trace", "count", "mu", "nu")  # Muon's momentum, and AdamW's state.


def labels(params: Params) -> Params:
    """Assigns each parameter to "muon" or "adamw" by its name."""

    def label(path: tuple, _: Array) -> str:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return "muon" if name.endswith(MUON_PARAMETERS) else "adamw"

    return jax.tree.map_with_path(label, params)


def newton_schulz(x: Float[Array, "stack short long"]) -> Float[Array, "stack short long"]:
    """Pushes each matrix's singular values towards 1. In bfloat16 this can diverge."""

    def iteration(_: Array, x: Array) -> Array:
        a = x @ x.mT
        return 3.4445 * x + (-4.7750 * a + 2.0315 * (a @ a)) @ x

    with jax.default_matmul_precision("highest"):
        x = x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-7)
        return jax.lax.fori_loop(0, 5, iteration, x)


def orthogonalise(updates: Params, _: Params | None = None) -> Params:
    """Muon's direction, scaled to AdamW's size. Matrices of one shape share a batch."""
    leaves, structure = jax.tree.flatten(updates)
    tall = [leaf.shape[-2] > leaf.shape[-1] for leaf in leaves]
    wide = [leaf.mT if flip else leaf for leaf, flip in zip(leaves, tall, strict=True)]
    by_shape = defaultdict(list)
    for i, leaf in enumerate(wide):
        by_shape[leaf.shape[-2:]].append(i)
    for shape, members in by_shape.items():
        stacks = [wide[i].reshape(-1, *shape) for i in members]
        result = 0.2 * max(shape) ** 0.5 * newton_schulz(jnp.concatenate(stacks))
        parts = jax.lax.split(result, [len(stack) for stack in stacks])
        for i, part in zip(members, parts, strict=True):
            part = part.reshape(wide[i].shape)
            leaves[i] = part.mT if tall[i] else part
    return jax.tree.unflatten(structure, leaves)


def make_optimizer(config: OptimConfig) -> optax.GradientTransformation:
    """Updates at the peak rates. The step scales them, so the schedule survives a skipped one."""
    muon = optax.chain(
        optax.trace(config.muon_momentum, nesterov=True),
        optax.stateless(orthogonalise),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(config.muon_lr),
    )
    adamw = optax.adamw(
        config.adam_lr, config.adam_b1, config.adam_b2, eps=1e-8, weight_decay=config.weight_decay
    )
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        optax.partition({"muon": muon, "adamw": adamw}, labels),
    )


def rate_multiplier(step: ArrayLike, steps: int, config: OptimConfig) -> Float[Array, ""]:
    """A linear warm-up from zero, then a cosine down to zero. Steps count from zero."""
    warmup = min(round(config.warmup_fraction * steps), steps - 1)
    return jnp.asarray(optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup, steps)(step))


def export_state(state: optax.OptState) -> dict[str, Any]:
    """The state under plain names, so that checkpoints do not depend on Optax's own nesting."""
    return {name: _without_masked(optax.tree.get(state, name)) for name in _STATE_FIELDS}


def import_state(config: OptimConfig, params: Params, saved: dict[str, Any]) -> optax.OptState:
    """Undoes `export_state`."""
    state = jax.eval_shape(make_optimizer(config).init, params)
    for name in _STATE_FIELDS:
        structure = jax.tree.structure(optax.tree.get(state, name))
        state = optax.tree.set(
            state, **{name: jax.tree.unflatten(structure, jax.tree.leaves(saved[name]))}
        )
    return state


def _without_masked(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {name: _without_masked(part) for name, part in tree.items() if jax.tree.leaves(part)}
