"""Decoding compressed state, and checking steps that use it against float64."""

import numpy as np

import optimcore as oc
from libraries import BF16, F16, F32, F64, assert_close, host, wide
from optimcore.state.slots import as_slots
from reference import RULES, SCHEMAS, STATEFUL
from twin import master_of


def is_square(name):
    return "sq" in name or name in ("sum", "exp_inf", "acc_delta", "exp_avg_var")


def moments_of(saved, rule, path="params", shape=()):
    """Decodes each moment as the documentation says to. Also gives each element's block's top."""
    found = {k.partition(".")[2]: v.copy() for k, v in saved.items() if k.startswith("groups")}
    tops = dict.fromkeys(found, 0)
    for slot in as_slots(SCHEMAS[rule].slots(dict(STATEFUL)[rule], shape, "float32")):
        name = slot.name
        stored = saved.get(f"{path}.{name}") if slot.role in ("moment", "statistic") else None
        if stored is None:
            continue
        tops[name] = 0
        if stored.dtype != np.int8:
            found[name] = (stored.view(BF16) if stored.dtype == np.int16 else stored).astype(F64)
            continue
        order = saved[f"{path}.block_axes"].tolist()
        order += [axis for axis in range(stored.ndim) if axis not in order]
        place = (
            np.arange(stored.size)
            .reshape(stored.transpose(order).shape)
            .transpose(np.argsort(order))
        )
        top = saved[f"{path}.{slot.scales}"].astype(np.int32)[place // 32]
        most = 255 if is_square(name) else 127
        code = stored.view(np.uint8).astype(np.int32) & most
        bits = np.where(code > 0, (code + np.maximum(top - most, 0)) << 20, 0).astype(np.int32)
        found[name] = bits.view(F32).astype(F64) * np.where(is_square(name) | (stored >= 0), 1, -1)
        tops[name] = np.asarray(top << 20, np.int32).view(F32).astype(F64)
    return found, tops


def check_steps(rule, options, storage, p, draw_grad, floor=1e-6):
    """Each step must be the float64 one from the stored values, but for one rounding of each."""
    if storage["state_dtype"] == "int8":
        options = {k: v for k, v in options.items() if k != "centered"}
    opt = getattr(oc, rule)(p, **options, **storage)
    spacing = {F16: 2**-10, BF16: 2**-7}.get(host(p).dtype, 1e-5)
    coarse = {"int8": 2**-3, "bfloat16": 2**-7, None: 1e-5}[storage["state_dtype"]]
    for t in (1, 2, 3):
        state = moments_of(opt.state_dict(), rule, shape=p.shape)[0] if t > 1 else {}
        grad = draw_grad(t)
        saved, start = opt.state_dict(), wide(p)
        if t > 1 and saved.keys() & {"params.master", "params.master_remainder"}:
            start = master_of(host(p), saved, "params").astype(F64)
        expected = RULES[rule](start, wide(grad), state, t, **options)
        opt.step(grad)
        assert_close(p, expected, spacing, floor)
        stored, tops = moments_of(opt.state_dict(), rule, shape=p.shape)
        assert stored.keys() == state.keys()
        for name, value in stored.items():
            slack = tops[name] * (2.0**-31 if is_square(name) else 2.0**-15)
            slack += 1e-6 * np.max(np.abs(state[name]), initial=0)
            assert np.all(np.abs(value - state[name]) <= coarse * np.abs(state[name]) + slack), name
    return opt
