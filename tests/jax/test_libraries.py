"""Flax NNX and Equinox train in bfloat16 with optimcore.jax, and resume through Orbax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint
import pytest
from flax import nnx

import optimcore.jax as oj
from jax_models import assert_near
from libraries import BF16, F32, random_arrays

X = jnp.asarray(random_arrays(0, [(64, 8)], BF16)[0])
Y = jnp.sin(X[:, :4].astype(F32))
OPTIMIZERS = {
    "master": oj.adamw(3e-3, weight_update="master", max_grad_norm=1.0),
    "int8": oj.adamw(3e-3, weight_update="stochastic", state_dtype="int8", ema_decay=0.9),
    "muon": oj.muon(0.01, weight_update="master"),
}


def squared_error(predicted):
    return jnp.square(predicted.astype(F32) - Y).mean()


class Flax:
    def __init__(self, tx, dtype=BF16):
        layers = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.model = nnx.Sequential(
            nnx.Linear(8, 32, **layers), nnx.relu, nnx.Linear(32, 4, **layers)
        )
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    @staticmethod
    @nnx.jit
    def _step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: squared_error(model(X)))(model)
        optimizer.update(model, grads)
        return loss

    def step(self):
        return self._step(self.model, self.optimizer)

    def arrays(self):
        return nnx.state((self.model, self.optimizer))

    def load(self, arrays):
        nnx.update((self.model, self.optimizer), arrays)


class Equinox:
    def __init__(self, tx, dtype=BF16):
        self.model = eqx.nn.MLP(8, 4, 32, 1, dtype=dtype, key=jax.random.key(0))
        self.state = tx.init(eqx.filter(self.model, eqx.is_array))

        @eqx.filter_jit
        def step(model, state):
            loss, grads = eqx.filter_value_and_grad(lambda m: squared_error(jax.vmap(m)(X)))(model)
            if hasattr(tx, "step"):
                return *tx.step(model, state, grads), loss
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state, loss

        self._step = step

    def step(self):
        self.model, self.state, loss = self._step(self.model, self.state)
        return loss

    def arrays(self):
        return eqx.filter(self.model, eqx.is_array), self.state

    def load(self, arrays):
        self.model, self.state = eqx.combine(arrays[0], self.model), arrays[1]


def loss_after(run, steps):
    return [run.step() for _ in range(steps)][-1]


@pytest.mark.parametrize("library", [Flax, Equinox])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes_and_keeps_up_with_float32(library, name, tmp_path):
    run, resumed = library(OPTIMIZERS[name]), library(OPTIMIZERS[name])
    first = loss_after(run, 1)
    loss_after(run, 49)
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run", run.arrays())
        saver.wait_until_finished()
        resumed.load(saver.restore(tmp_path / "run", resumed.arrays()))
    last = loss_after(run, 100)
    assert loss_after(resumed, 100) == last
    assert_near(resumed.arrays(), run.arrays(), 0)
    stock = library(optax.contrib.muon(0.01) if name == "muon" else optax.adamw(3e-3), F32)
    assert last < min(first / 5, 2 * loss_after(stock, 150))


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_callable_model_as_params_and_as_a_mask(name):
    model = Equinox(optax.identity(), F32).model
    arrays = eqx.filter(model, eqx.is_array)
    mask = jax.tree.map(lambda x: x.ndim > 1, arrays)
    assert callable(mask)
    ours, peer = (getattr(m, name)(0.1, weight_decay=0.5, mask=mask) for m in (oj, optax))
    right = peer.update(arrays, peer.init(arrays), arrays)[0]
    for params in (arrays, model):
        assert_near(ours.update(arrays, ours.init(arrays), params)[0], right)
