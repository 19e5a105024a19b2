"""The whole network: encode a table once, loop over the tied blocks, and decode."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tabloop_jax.config import ComputeConfig, ModelConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.model import feedback
from tabloop_jax.model.attention import Peers
from tabloop_jax.model.block import Block, KeysValues
from tabloop_jax.model.encoders import Encoder
from tabloop_jax.model.initial import initial_values
from tabloop_jax.model.layers import LayerNorm, Linear, apply, gelu, precision
from tabloop_jax.model.loop import Run, State, run_blocks
from tabloop_jax.model.schedule import Schedule
from tabloop_jax.tables import Tables, abstract_tables

Params = dict[str, Any]


class Readout(NamedTuple):
    """The outputs after each step of a schedule. Only the query rows' logits mean anything."""

    logits: Float[Array, "steps B T C"]
    states: Float[Array, "steps B T D"]


class Decoder(nn.Module):
    """g of Eq. 3: a norm and an MLP, whose logits, or quantiles, are float32."""

    outputs: int
    dtype: str

    @nn.compact
    def __call__(self, state: Float[Array, "*rows D"]) -> Float[Array, "*rows C"]:
        hidden = Linear(2 * state.shape[-1], self.dtype, name="hidden")
        return Linear(self.outputs, name="output")(
            gelu(hidden(LayerNorm(self.dtype, name="norm")(state)))
        )


@dataclass(frozen=True)
class TabLoop:
    """Tab-Loop or an untied model. It holds settings only, and every method is a pure function.

    >>> model = TabLoop(ModelConfig())
    >>> params = model.init(seed=0)
    >>> logits = jax.jit(model.logits)(params, tables)  # doctest: +SKIP
    """

    config: ModelConfig = field(default_factory=ModelConfig)
    compute: ComputeConfig = field(default_factory=ComputeConfig)
    # A bound on `n_context`, if one is known: later rows then get no keys or values.
    max_context: int | None = None
    min_context: int = 0  # Likewise: earlier rows then get no feedback.

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.config, self.compute, self.max_context)

    @property
    def block(self) -> Block:
        config, compute = self.config, self.compute
        shared = (config.ffn_factor, compute.dtype, compute.attention)
        return Block(config.icl_heads, *shared, qassmax=True, max_keys=self.max_context)

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.config.outputs, self.compute.dtype)

    @property
    def compressor(self) -> feedback.Compress:
        return feedback.Compress(self.config.feedback, self.compute.dtype)

    @functools.cached_property
    def shapes(self) -> Params:
        """The parameters' shapes. Those of the in-context blocks are stacked on a leading axis."""
        plain, width = (
            TabLoop(self.config, ComputeConfig(attention="chunked")),
            self.config.icl_width,
        )

        def init(tables: Tables) -> Params:
            key, state = jax.random.key(0), jnp.zeros((1, 1, width))
            keys = jax.random.split(key, self.config.icl_blocks)
            blocks = jax.vmap(lambda key: plain.block.init(key, state, tables.n_context))(keys)
            params = {
                "encoder": plain.encoder.init(key, tables)["params"],
                "blocks": blocks["params"],
                "decoder": plain.decoder.init(key, state)["params"],
            }
            if self.config.injection == "linear":
                params["carry"] = jnp.zeros((2 * width, width))
            if self.config.feedback != "none":
                params["feedback"] = plain.compressor.init(key, state)["params"]
            return params

        return jax.eval_shape(init, abstract_tables(1, 1, 1))

    def init(self, seed: int) -> Params:
        """Fresh float32 parameters."""
        return initial_values(self.shapes, seed, self.config)

    def encode(self, params: Params, tables: Tables) -> State:
        """X0: each row's vector, plus its label's embedding if it is in the context."""
        return apply(self.encoder, params["encoder"], tables)

    def inject(self, params: Params, state: State, x0: State) -> State:
        """The input of a block: S + X0 (Eq. 2), S alone, or W [S; X0] (Appendix A.3)."""
        if self.config.injection == "linear":
            both = jnp.concatenate([state, x0], axis=-1)
            return jnp.dot(both, params["carry"], precision=precision(both.dtype))
        return state + x0 if self.config.injection == "add" else state

    def run(
        self,
        params: Params,
        state: State,
        x0: State,
        n_context: Int[Array, " B"],
        schedule: Schedule,
        tap: Callable[[State], Any] = lambda state: None,
        cache: KeysValues | None = None,
        peers: Peers | None = None,
    ) -> Run:
        """Advances the state through a schedule, keeping each application's keys and values.

        With a `cache` of those, one for each block, the state holds queries alone, or with `peers`
        queries and their feedback.
        """

        def apply_block(block: tuple[Params, KeysValues | None], state: State) -> tuple[State, Any]:
            return apply(self.block, block[0], state, n_context, block[1], peers)

        recompute = self.compute.remat_loops or state.shape[1] > self.compute.remat_rows
        return run_blocks(
            jax.checkpoint(apply_block) if recompute else apply_block,
            (params["blocks"], cache),
            state,
            schedule,
            inject=lambda state: self.inject(params, state, x0),
            tap=tap,
            unroll=self.compute.unroll and not recompute,
            roll_blocks=recompute,
        )

    def compress(self, params: Params, state: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        """The feedback tokens of these states."""
        return apply(self.compressor, params["feedback"], state)

    def passes(
        self, params: Params, x0: State, n_context: Int[Array, " B"], count: int, group: int = 1
    ) -> list[State]:
        """Latent chain-of-thought's state after each pass. Only the first runs the context."""
        first, start = self.run(params, x0, x0, n_context, Schedule.loops(1)), self.min_context
        cache = jax.tree.map(lambda *x: jnp.concatenate(x), *first.kept)

        def blocks(tokens: State, peers: Peers) -> State:
            options: dict[str, Any] = {"cache": cache, "peers": peers}
            return self.run(params, tokens, tokens, n_context, Schedule.loops(1), **options).state

        compress = functools.partial(self.compress, params)
        states = feedback.rounds(blocks, compress, x0[:, start:], first.state[:, start:], group)
        return [first.state.at[:, start:].set(s) for s in itertools.islice(states, count)]

    def in_context(
        self, params: Params, x0: State, n_context: Int[Array, " B"], group: int = 1
    ) -> State:
        """The state after the model's own depth. `group` queries share their feedback."""
        if self.config.feeds_back:
            return self.passes(params, x0, n_context, self.config.loops, group)[-1]
        return self.run(params, x0, x0, n_context, Schedule.loops(self.config.loops)).state

    def refine(self, params: Params, state: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        """The ablation that keeps feedback's MLP, without recurrence. Other models skip it."""
        return state + self.compress(params, state) if self.config.feedback == "head" else state

    def decode(self, params: Params, state: Float[Array, "*rows D"]) -> Float[Array, "*rows C"]:
        """The logits of Eq. 3. One decoder serves every depth."""
        return apply(self.decoder, params["decoder"], self.refine(params, state))

    def logits(
        self, params: Params, tables: Tables, schedule: Schedule | None = None
    ) -> Float[Array, "B T C"]:
        """The logits at the end of a schedule, by default after `config.loops` loops."""
        return self.decode(params, self._from_start(params, tables, schedule, lambda _: None).state)

    def readout(self, params: Params, tables: Tables, schedule: Schedule | None = None) -> Readout:
        """The logits and states after every step of a schedule, from one pass."""

        def tap(state: State) -> Readout:
            return Readout(self.decode(params, state), state)

        return self._from_start(params, tables, schedule, tap).taps

    def _from_start(
        self, params: Params, tables: Tables, schedule: Schedule | None, tap: Callable[[State], Any]
    ) -> Run:
        x0 = self.encode(params, tables)
        schedule = Schedule.loops(self.config.loops) if schedule is None else schedule
        if not self.config.feeds_back:
            return self.run(params, x0, x0, tables.n_context, schedule, tap)
        if schedule.block is not None or schedule.active is not None:
            raise TabLoopError("a model with feedback runs a fixed count of whole loops")
        states = self.passes(params, x0, tables.n_context, jnp.size(schedule.inject))
        return Run(states[-1], jax.vmap(tap)(jnp.stack(states)), None)
