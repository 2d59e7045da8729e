"""Muon's accuracy, batches and refusals. test_rules.py covers its options."""

import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
from compressed_state import check_steps
from layouts import guarded_view
from libraries import (
    BF16,
    DTYPES,
    F32,
    F64,
    NUMPY,
    TORCH_CUDA,
    assert_close,
    assert_same_bits,
    host,
    may_have_integer_products,
    needs_gpu,
    random_arrays,
    wide,
)
from muon_reference import lr_factor, orthogonalised
from processes import python
from reference import muon
from twin import Twin

BARE = {"lr": 1, "weight_decay": 0}
SHAPES = [(96, 96), (64, 300), (300, 64), (131, 157), (259, 777), (1, 50), (50, 1), (8, 2049)]
SHAPES += [(2049, 13), (16, 1100), (15, 19), (17, 40)]  # Around the limit of thin products.
SPECTRA = {
    "gaussian": None,
    "power law": lambda n: 1 / np.arange(1, n + 1),
    "steep": lambda n: np.logspace(0, -6, n),
    "one spike": lambda n: np.r_[1000, np.ones(n - 1)],
    "rank 1": lambda n: np.eye(n)[0],
}


@pytest.fixture(params=["numpy", *(pytest.param(x, marks=needs_gpu) for x in ("cuda", "cublas"))])
def products(request, monkeypatch):
    """A library for each source of products. On Hopper, "cuda" is our own kernel."""
    monkeypatch.setenv("OPTIMCORE_CUBLAS_ONLY", str(int(request.param == "cublas")))
    return NUMPY if request.param == "numpy" else TORCH_CUDA


def with_spectrum(shape, spectrum):
    (matrix,) = random_arrays(sum(shape), [shape], F64)
    if spectrum is None:
        return matrix
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)
    return u * spectrum(min(shape)) @ vt


def first_moves(xp, grads, **options):
    params = xp.arrays([np.zeros_like(g) for g in grads])
    oc.Muon(params, **BARE, **options).step(xp.arrays(grads))
    return params


def torchs_first_moves(grads, ns_steps=5):
    params = [torch.zeros(g.shape) for g in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    torch.optim.Muon(params, **BARE, ns_steps=ns_steps).step()
    return params


def errors(moves, grads, **options):
    """Each relative to its matrix's norm."""
    exact = [muon(0 * wide(g), wide(g), {}, 1, **BARE, **options) for g in grads]
    pairs = zip(map(wide, moves), exact, strict=True)
    return np.array([np.linalg.norm(move - right) / np.linalg.norm(right) for move, right in pairs])


@pytest.mark.every_isa
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_at_most_torchs_or_five_percent(products, spectrum, scale):
    grads = [(scale * with_spectrum(shape, SPECTRA[spectrum])).astype(F32) for shape in SHAPES]
    torchs = errors(torchs_first_moves(grads), grads)
    may_be_integers = list(map(may_have_integer_products, SHAPES))
    allowed = (
        np.maximum(torchs, 0.05) if products.on_gpu else np.where(may_be_integers, torchs, 1e-3)
    )
    found = errors(first_moves(products, grads), grads)
    assert np.all(found <= allowed), (found, allowed)


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "ns_steps", "allowed"), [(F32, 5, 0.02), (F32, 16, 1e-3), (F64, 5, 1e-9)], ids=str
)
def test_symmetric_products_that_cublas_takes_in_strips(monkeypatch, dtype, ns_steps, allowed):
    """These are in float16, float32 and float64. The last strip has 512, 6 or 70 columns."""
    monkeypatch.setenv("OPTIMCORE_CUBLAS_ONLY", "1")
    grads = random_arrays(0, [(1024, 1100), (1024, 1100), (1700, 1030), (1606, 1700)], dtype)
    moves = first_moves(TORCH_CUDA, grads, ns_steps=ns_steps)
    assert errors(moves, grads, ns_steps=ns_steps).max() < allowed


#: Where a few elements dwarf the rest, or many are equal, rounding to integers could lose the most.
PATTERNS = {
    "constant": np.ones_like,
    "constant rows": lambda g: np.ones_like(g) * g[:, :1],
    "few values": lambda g: np.outer(1 + (g[:, 0] > 0), 1 + (g[0] > 0)),
    "one large row": lambda g: g * np.r_[1e4, np.ones(len(g) - 1)][:, None],
    "one large element": lambda g: np.where(g == g.max(), 1e5, g),
    "falling columns": lambda g: g * np.logspace(0, -8, g.shape[1]),
    "zero rows": lambda g: g * (g[:, :1] > 0),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_cpu_is_accurate_on_gradients_with_a_pattern(pattern):
    shapes = [(96, 96), (64, 300), (259, 777), (777, 259)]
    grads = [PATTERNS[pattern](g).astype(F32) for g in random_arrays(0, shapes)]
    assert errors(first_moves(NUMPY, grads), grads).max() < 0.025


@pytest.mark.parametrize(
    "options", [{"ns_coefficients": "polar_express"}, {"ns_steps": 1}, {"ns_steps": 10}], ids=str
)
def test_other_iterations_are_accurate_and_stay_bounded(products, options):
    grads = random_arrays(0, SHAPES[1:])
    assert errors(first_moves(products, grads, **options), grads, **options).max() < 0.02
    grads = [
        with_spectrum(s, spectrum).astype(F32) for s in SHAPES for spectrum in SPECTRA.values()
    ]
    for move in map(wide, first_moves(products, grads, **options)):
        assert np.linalg.norm(move, 2) < 1.3 * lr_factor(None, *move.shape)


@pytest.mark.parametrize("ns_steps", [5, 8, 12, 20])
def test_long_iterations_keep_rows_whose_sizes_fall_by_many_orders(products, ns_steps):
    grads = [
        (g * np.logspace(0, -orders, len(g))[:, None]).astype(F32)
        for g in random_arrays(0, SHAPES[:5])
        for orders in (4, 8, 12)
    ]
    allowed = np.maximum(
        errors(torchs_first_moves(grads, ns_steps), grads, ns_steps=ns_steps), 0.05
    )
    found = errors(first_moves(products, grads, ns_steps=ns_steps), grads, ns_steps=ns_steps)
    assert np.all(found <= allowed), (found, allowed)


@pytest.mark.parametrize("options", [{}, {"eps": 0}, {"normuon_beta": 0.9}], ids=str)
def test_a_zero_gradient_only_decays(products, options):
    params = products.arrays([np.ones(shape, F32) for shape in [*SHAPES, (0, 4), (4, 0)]])
    opt = oc.Muon(params, lr=0.5, weight_decay=0.5, **options)
    opt.step(products.arrays([0 * host(p) for p in params]))
    assert all(np.all(host(p) == 0.75) for p in params)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"normuon_beta": 0.9}], ids=str)
def test_a_bad_matrix_reaches_no_other(products, options, bad):
    shapes = [(3, 20, 70), (3, 20, 45), (3, 70, 20), (3, 21, 21), (3, 5, 33), (3, 33, 5)]
    shapes += [] if products.on_gpu else [(3, 65, 70), (3, 130, 65)]
    grads = random_arrays(0, shapes)
    expected = first_moves(products, grads, batch_axes=1, **options)
    for grad in grads:
        grad[1, -1, -1] = bad
    found = first_moves(products, grads, batch_axes=1, **options)
    assert_same_bits([p[::2] for p in found], [p[::2] for p in expected])
    assert all(np.isnan(host(p[1])).any() for p in found)
    # That left NaN in the scratch memory, padding included.
    again = first_moves(products, random_arrays(0, shapes), batch_axes=1, **options)
    assert_same_bits(again, expected)


#: Other libraries may have loaded cuBLAS already, so the loader itself must deny it.
HIDING_LOADER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
void* dlopen(const char* name, int mode) {
  if (getenv("HIDE_CUBLAS") && name && strstr(name, "cublas")) return NULL;
  return ((void* (*)(const char*, int))dlsym(RTLD_NEXT, "dlopen"))(name, mode);
}
"""
WITHOUT_CUBLAS = """
import os, torch, optimcore as oc
params = [torch.ones(2, device="cuda"), torch.ones(2, 2, device="cuda")]
grads = [param.clone() for param in params]
os.environ["HIDE_CUBLAS"] = "1"
oc.SGD(params[0], lr=1).step(grads[0])
try:
    oc.Muon(params).step(grads)
except RuntimeError as error:
    print(params[0].tolist(), params[1].tolist(), error)
"""


@needs_gpu
def test_without_cublas_it_says_what_to_install(tmp_path):
    loader = str(tmp_path / "loader.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-ldl", "-o", loader]
    subprocess.run(command, input=HIDING_LOADER, text=True, check=True)
    result = python("-c", WITHOUT_CUBLAS, LD_PRELOAD=loader, OPTIMCORE_CUBLAS_ONLY="1")
    assert result.stdout.startswith("[0.0, 0.0] [[1.0, 1.0], [1.0, 1.0]]"), result.stderr
    assert "pip install nvidia-cublas" in result.stdout


@st.composite
def cases(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    parts = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    columns = draw(st.lists(st.integers(1, 9), min_size=1, max_size=2))
    options = {
        "batch_axes": len(batch),
        "split": parts,
        "ns_steps": draw(st.integers(0, 7)),
        "normuon_beta": draw(st.sampled_from([None, 0.8])),
        "adjust_lr_fn": draw(st.sampled_from([None, "spectral_unclamped"])),
    }
    return (*batch, sum(parts), *columns), options


@given(data=st.data(), case=cases(), dtype=st.sampled_from(DTYPES))
def test_any_matrices_in_any_layout(products, data, case, dtype):
    shape, options = case
    p, g = (guarded_view(data, products, shape, dtype, seed) for seed in (0, 1))
    twin = Twin(products, "Muon", options | {"lr": 0.05}, [p.values.copy()])
    twin.params = [p.view]
    twin.opt = oc.Muon(twin.params, lr=0.05, **options)
    twin.step([g.values])
    twin.step([g.values**2])
    twin.check()
    p.check_surroundings()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((37, 90), {}),
        ((96, 256), {"split": 3}),
        ((33, 50), {"split": (11, 22)}),  # These matrices share blocks of int8.
        ((3, 9, 50), {"batch_axes": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_compressed_momentum_is_one_rounding_from_float64(
    backend, order, shape, options, state_dtype, dtype
):
    def draw(seed):
        return backend.array(np.array(random_arrays(seed, [shape], dtype)[0], order=order))

    storage = {"state_dtype": state_dtype, "weight_update": "stochastic"}
    floor = 1e-3 if backend.on_gpu else 1e-5
    check_steps("Muon", options | {"lr": 0.1}, storage, draw(0), draw, floor)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_the_matrices_of_one_tensor_have_noise_of_their_own(backend, state_dtype):
    p = backend.array(np.ones((2, 32, 64), BF16))
    opt = oc.Muon(p, lr=0.01, batch_axes=1, weight_update="stochastic", state_dtype=state_dtype)
    opt.step(backend.array(np.stack(random_arrays(0, [(32, 64)]) * 2)))
    for first, second in (host(p), opt.state_dict()["params.momentum_buffer"]):
        assert np.mean(first != second) > 0.1


def test_more_matrices_than_the_scratch_holds(products):
    """It takes at least three batches."""
    count, shape = (100, (64, 100_000)) if products.on_gpu else (12, (16, 100_000))
    device = "cuda" if products.on_gpu else "cpu"
    torch.manual_seed(0)
    grads = torch.randn(count, *shape, device=device)
    params = torch.zeros_like(grads)
    opt = oc.Muon(list(params), **BARE)
    if products.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    opt.step(list(grads))
    if products.on_gpu:
        assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**30
    for i in (0, count // 2, count - 1):
        assert_close(params[i], -orthogonalised(wide(grads[i])), 0.02, floor=1e-4)
    assert_close(params.flatten(1).norm(dim=1), [float(params[0].norm())] * count, 0.02)


def test_one_clip_and_one_skip_cover_both_rules(products):
    shapes = [(6, 9), (5,)]
    options = {"lr": 0.01, "max_grad_norm": 0.1, "adamw_eps": 0.1, "skip_nonfinite": True}
    twin = Twin(products, "Muon", options | {"ema_decay": 0.5}, random_arrays(0, shapes))
    for bad in (0, 1):
        twin.step(random_arrays(bad + 1, shapes))
        grads = random_arrays(9, shapes)
        grads[bad].flat[0] = np.nan
        before = twin.opt.state_dict(), list(map(host, twin.params))
        assert twin.opt.step(products.arrays(grads)).skipped
        assert_same_bits(twin.opt.state_dict(), before[0])
        assert_same_bits(twin.params, before[1])
    twin.check()


def test_options_that_shape_the_iteration_may_change_between_steps(backend):
    twin = Twin(backend, "Muon", {"lr": 0.1}, random_arrays(0, [(12, 30)], F64))
    changes = {"ns_steps": 2, "split": 3, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5}
    for step, (name, value) in enumerate(changes.items()):
        twin.step(random_arrays(step + 1, [(12, 30)], F64))
        setattr(twin.opt, name, value)
        twin.options[name] = value
    twin.step(random_arrays(9, [(12, 30)], F64))
    twin.check()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 3, 4), {}, r"params\[1\] has shape \(2, 3, 4\), which is ambiguous: set batch_axes"),
        ((6,), {"use_muon": True}, r"params\[1\] has shape \(6,\), which holds no matrix"),
        ((7, 4), {"split": 3}, r"params\[1\] has 7 rows, but split asks for 3 equal parts"),
        ((7, 4), {"split": (3, 3)}, r"params\[1\] has 7 rows, but split adds up to 6"),
        ((6, 4), {"split": (6, 0)}, "split must be between 1 and"),
        ((6, 4), {"split": 1.5}, "split must be an int"),
        ((6, 4), {"split": ()}, "split must list 1 to 16"),
        ((6, 4), {"ns_coefficients": (1, 2)}, "ns_coefficients must be three numbers"),
        ((6, 4), {"ns_coefficients": [(1, 2, np.nan)]}, "ns_coefficients must be finite"),
        ((6, 4), {"ns_coefficients": "polar"}, "ns_coefficients must be .*polar_express"),
        ((6, 4), {"ns_steps": 100}, "ns_steps must be between 0 and 99"),
        ((6, 4), {"batch_axes": -1}, "batch_axes must be between"),
        ((6, 4), {"adjust_lr_fn": "rms"}, "adjust_lr_fn must be .*match_rms_adamw"),
        ((6, 4), {"adamw_betas": (0.9, 1)}, ": adamw_betas must be"),
    ],
)
def test_what_does_not_fit_is_refused(shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.Muon([np.ones((6, 6)), np.ones(shape)], **options)


@pytest.mark.parametrize(
    ("name", "one", "many"),
    [("split", 3, (2, 4)), ("ns_coefficients", (3, -4, 2), "polar_express")],
)
def test_a_groups_list_replaces_a_single_default_and_the_reverse(name, one, many):
    for default, own in ((one, many), (many, one)):
        (first,), (second,), grads = (random_arrays(seed, [(6, 4)], F64) for seed in (0, 0, 1))
        oc.Muon([oc.Group(first, **{name: own})], **{name: default}).step(grads)
        oc.Muon([second], **{name: own}).step(grads)
        np.testing.assert_array_equal(first, second)


def test_a_later_change_that_does_not_fit_changes_nothing(backend):
    params, grads = (backend.arrays(random_arrays(seed, [(5,), (6, 4)])) for seed in (0, 1))
    opt = oc.Muon(params)
    opt.step(grads)
    before = opt.state_dict(), list(map(host, params))
    for name, value in {"use_muon": False, "normuon_beta": 0.5, "batch_axes": 1}.items():
        with pytest.raises(ValueError, match=r"cannot change|make a new optimizer"):
            setattr(opt, name, value)
    opt.split = 4
    with pytest.raises(ValueError, match="has 6 rows, but split asks for 4"):
        opt.step(grads)
    assert_same_bits(opt.state_dict(), before[0])
    assert_same_bits(params, before[1])
