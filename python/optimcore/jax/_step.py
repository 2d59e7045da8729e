"""The rules of the core as a gradient transformation."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._types import Array, Tree
from . import _ffi
from ._call import Call, Operands, Shared
from ._groups import NORM, Hyperparameters, is_traced
from ._leaves import Layout, Leaf, per_leaf
from ._norms import global_norm
from ._state import OptaxState, Source, State, filler, first_slots

_MASTERS = {"bfloat16": "master_remainder", "float16": "master"}
#: By a mask's name: what changes in the first rule's options where it is false.
_MASKED: dict[str, dict[str, Any]] = {
    "mask": {"weight_decay": 0},
    "weight_decay_mask": {"weight_decay": 0},
    "trust_ratio_mask": {"adapt": "never"},
}
_FOREIGN_STATE = "the state must be one that this optimizer's init made"


class Transformation(optax.GradientTransformationExtraArgs):
    #: `step(params, state, grads) -> (params, state)`, in place where they are donated.
    step: Callable[[Tree, State, Tree], tuple[Tree, State]]
    #: `from_optax(optax_state, params) -> state` continues a run of the same optimizer in optax.
    from_optax: Callable[[Tree, Tree], State]


class Rule(NamedTuple):
    name: str
    learning_rate: Any
    options: Mapping[str, Any]
    call: type[Call] = Call
    #: Leaves of one call.
    most_leaves: int = _ffi.TENSORS_PER_CALL
    #: Whatever its options are.
    reads_weights: bool = False


class Choice(NamedTuple):
    """For one leaf: a rule by its number, what changes in that rule's options, and the layout."""

    rule: int = 0
    changes: Mapping[str, Any] = {}
    layout: Layout | None = None


#: Takes the parameters and their flat form, and chooses for each leaf.
Chooser = Callable[[Tree, _ffi.Flat], list[Choice]]


def _seed_words(where: str, seed: Any) -> Array:
    if isinstance(seed, jax.Array) and seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        low = seed.astype(jnp.uint32)
        return jnp.stack([low, (seed >> 32).astype(low.dtype) if seed.itemsize > 4 else 0 * low])
    if not hasattr(seed, "__index__") or is_traced(seed) or not 0 <= seed < 2**64:
        raise ValueError(f"{where}: seed must be an integer from 0 to 2^64 - 1, got {seed!r}")
    return jnp.array(divmod(int(seed), 2**32)[::-1], jnp.uint32)


class Optimizer:
    """`given` has the arguments of an optimizer's function, with those that all share."""

    def __init__(
        self, where: str, given: Mapping[str, Any], rules: Sequence[Rule], choose: Chooser | None
    ) -> None:
        self._where, self._rules, self._choose = where, rules, choose
        self._masks = {name: given[name] for name in _MASKED if given.get(name) is not None}
        limit, self._skips = given["max_grad_norm"], bool(given["skip_nonfinite"])
        self._measures = limit is not None or self._skips
        #: The parameters that `init` saw last, as shapes and dtypes.
        self._seen: _ffi.Flat | None = None
        self._seed = 0 if given["seed"] is None else given["seed"]
        _seed_words(where, self._seed)
        storage = {name: given[name] for name in ("weight_update", "state_dtype", "ema_decay")}
        if not isinstance(storage["state_dtype"], str):
            storage["state_dtype"] = jnp.dtype(storage["state_dtype"]).name
        self._values = [
            Hyperparameters(rule.name, rule.learning_rate, limit, {**rule.options, **storage})
            for rule in rules
        ]
        for values in self._values:
            call = Call((values.group,), (), False, self._measures, self._skips)
            call.check(values.known(where), [], [])

    def _leaves(self, params: Tree, flat: _ffi.Flat) -> list[tuple[int, Leaf]]:
        """Each leaf that is not None, after the number of its rule."""
        choices = self._choose(params, flat) if self._choose else [Choice()] * len(flat.leaves)
        masks = [
            (per_leaf(f"{self._where}: {name}", mask, params, flat.structure), _MASKED[name])
            for name, mask in self._masks.items()
        ]
        leaves = []
        for i, (rule, changes, layout) in enumerate(choices):
            if (weight := flat.leaves[i]) is None:
                continue
            group = self._values[rule].group.changed(changes)
            for flags, change in masks:
                group = group.changed(change) if rule == 0 and not flags[i] else group
            leaves.append((rule, Leaf.of(i, weight, group, layout)))
        return leaves

    def _moments(self, params: Tree, flat: _ffi.Flat, source: Source) -> dict[str, Tree]:
        # The keys must not depend on the leaves: optax's tools compare with those of an empty tree.
        names = [each.group.slot_names() for each in self._values]
        trees: dict[str, list[Array]] = defaultdict(lambda: [None] * len(flat.leaves))
        leaves = self._leaves(params, flat)
        for _, leaf in leaves:
            for name, value in first_slots(leaf, flat.leaves[leaf.position], source).items():
                trees[name][leaf.position] = value
        for rule, leaf in leaves:
            for name in names[rule]:
                is_needed = name in trees or name not in _MASTERS.values()
                if is_needed and trees[name][leaf.position] is None:
                    trees[name][leaf.position] = filler(flat.leaves[leaf.position])
        moments = {name: flat.structure.unflatten(trees[name]) for name in [*chain(*names), *trees]}
        if not type(params).__module__.startswith("optax"):
            abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), flat.leaves)
            self._seen = flat._replace(leaves=abstract)
            return moments
        return moments | {
            name: self._unused_master(dtype, moments[name])
            for dtype, name in _MASTERS.items()
            if name in moments
        }

    def _unused_master(self, dtype: str, usual: Tree) -> Tree:
        """optax's tools find the trees that are like the parameters by calling `init` on an empty
        tree. The master of a dtype that no weight has is not one: its fillers could not be sharded.
        """
        if self._seen is None:
            return 0  # Those tools then leave it alone, whatever it is.
        if any(x is not None and x.dtype.name == dtype for x in self._seen.leaves):
            return usual
        return self._seen.structure.unflatten([None] * len(self._seen.leaves))

    def init(self, params: Tree) -> State:
        flat = _ffi.flatten(self._where, "params", params, keeps_none=True)
        return State(jnp.zeros((), jnp.int32), self._moments(params, flat, lambda *_: None))

    def from_optax(self, optax_state: Tree, params: Tree) -> State:
        flat = _ffi.flatten(self._where, "params", params, keeps_none=True)
        source = OptaxState(self._where, optax_state, flat)
        moments = self._moments(params, flat, source)
        return State(source.count, moments)

    def step(self, params: Tree, state: State, grads: Tree) -> tuple[Tree, State]:
        return self._advance(params, state, grads, gives_updates=False)

    def update(
        self, updates: Tree, state: State, params: Tree = None, **_: Any
    ) -> tuple[Tree, State]:
        if params is None and any(map(_reads_weights, self._rules, self._values)):
            raise ValueError(f"{self._where}: update needs params")
        if params is None and self._rounds_weights(updates):
            raise ValueError(f"{self._where}: update needs params, to round 16-bit weights")
        return self._advance(updates if params is None else params, state, updates, True)

    def _rounds_weights(self, grads: Tree) -> bool:
        """float32 gradients do not show that their weights have 16 bits, but `init` may have."""
        leaves = _ffi.flatten(self._where, "grads", grads, keeps_none=True).leaves
        seen = self._seen.leaves if self._seen else []
        if [getattr(x, "shape", None) for x in seen] == [getattr(x, "shape", None) for x in leaves]:
            leaves += seen
        has_16_bits = any(x is not None and x.dtype.itemsize == 2 for x in leaves)
        return has_16_bits and self._values[0].group.get("weight_update") != "nearest"

    def _advance(
        self, params: Tree, state: State, grads: Tree, gives_updates: bool
    ) -> tuple[Tree, State]:
        where = self._where
        if not isinstance(state, State):
            raise ValueError(
                f"{where}: {_FOREIGN_STATE}, got {type(state).__name__}. It is the second "
                "argument, and from_optax converts a state of optax's"
            )
        gradients = _ffi.flatten(where, "grads", grads, keeps_none=True)
        results, flat = gradients.weights_for(where, params)
        leaves = self._leaves(params, flat)
        slots = _slots_in(where, state, flat, [leaf for _, leaf in leaves])
        if gives_updates:
            results = [None] * len(results)

        def operands_of(leaf: Leaf, i: int) -> Operands:
            own = [slots[slot.name][i] for slot in leaf.slots]
            return Operands(flat.leaves[i], own, gradients.leaves[i])

        count = jnp.asarray(state.count, jnp.int32)
        norm = global_norm(gradients.leaves) if self._measures else jnp.zeros((), jnp.float32)
        batches: dict[tuple[int, bool], list[Leaf]] = defaultdict(list)
        for rule, leaf in leaves:
            direct = gives_updates and not leaf.rounds_its_weight
            batches[rule, direct].append(leaf)
        for (rule, direct), batch in batches.items():
            values, most = self._values[rule], self._rules[rule].most_leaves
            if len(batch) > most and values.group.needs_whole_tensors:
                batch.sort(key=lambda leaf: leaf.shape)  # Matrices of one shape go together.
            numbers = values.at(count)
            known = values.known(where, numbers)
            numbers[NORM] = norm
            vector = jnp.stack([jnp.asarray(number, float) for number in numbers])
            shared = Shared(vector, _seed_words(where, self._seed), count)
            for part in _ffi.calls_for(len(batch), most):
                some = batch[part]
                groups = tuple(dict.fromkeys(leaf.group for leaf in some))
                call = self._rules[rule].call(groups, (*some,), direct, self._measures, self._skips)
                operands = [operands_of(leaf, leaf.position) for leaf in some]
                call.check(known, operands, flat.paths)
                for leaf, old, new in zip(some, operands, call(shared, operands), strict=True):
                    result = new.weight
                    if direct and self._skips:  # A skipped step writes nothing.
                        result = jnp.where(jnp.isfinite(norm), result, 0)
                    elif gives_updates and not direct:
                        result = _difference(leaf, result, old.weight)
                    results[leaf.position] = result
                    for slot, value in zip(leaf.slots, new.slots, strict=True):
                        slots[slot.name][leaf.position] = value

        counted = optax.safe_increment(count)
        return flat.structure.unflatten(results), State(
            jnp.where(jnp.isfinite(norm), counted, count) if self._skips else counted,
            {name: flat.structure.unflatten(values) for name, values in slots.items()},
        )


def _reads_weights(rule: Rule, values: Hyperparameters) -> bool:
    group = values.group
    return (
        rule.reads_weights
        or group.needs_whole_tensors
        or group.get("weight_decay") not in (None, 0)
        or group.get("ema_decay") is not None
    )


def _difference(leaf: Leaf, new: Array, old: Array) -> Array:
    """An infinite weight that stays has none. A master must stay in step with its weight, so it
    gets float32, which holds the difference exactly."""
    exact = jnp.where(new == old, 0, new.astype(jnp.float32) - old.astype(jnp.float32))
    return exact if leaf.group.get("weight_update") == "master" else exact.astype(old.dtype)


def _slots_in(
    where: str, state: State, params: _ffi.Flat, leaves: list[Leaf]
) -> dict[str, list[Array]]:
    """The leaves of each of the state's trees, which must be what the stepped leaves need."""
    slots = {
        name: params.matching(f"{where}: state.moments[{name!r}]", tree)
        for name, tree in state.moments.items()
    }
    for leaf in leaves:
        i = leaf.position
        needed = {slot.name: slot.dtype for slot in leaf.slots}
        found = {name: jnp.asarray(each[i]) for name, each in slots.items() if each[i] is not None}
        found = {k: x for k, x in found.items() if k in needed or x.size != 1}  # No filler.
        dtypes = {name: value.dtype.name for name, value in found.items()}
        if dtypes != needed:
            raise ValueError(
                f"{where}: {_FOREIGN_STATE}: params{params.paths[i]} needs {needed}, got {dtypes}"
            )
        for name, value in found.items():
            slots[name][i] = value
    return slots
