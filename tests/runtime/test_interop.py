"""The traps of reading other libraries' tensors."""

import ctypes
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optimcore as oc
from libraries import F32, assert_close


class Producer:
    """A library that optimcore has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Edited(Producer):
    """Changes fields of the DLManagedTensorVersioned that numpy exports."""

    FIELDS = (
        ("major", 0, 4),
        ("flags", 24, 8),
        ("data", 32, 8),
        ("device", 40, 4),
        ("strides", 64, 8),
        ("byte_offset", 72, 8),
    )

    def __init__(self, array, **edits):
        super().__init__(array)
        self.edits = edits

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        for name, offset, size in self.FIELDS:
            if name in self.edits:
                ctypes.memmove(
                    address + offset, self.edits[name].to_bytes(size, sys.byteorder), size
                )
        return capsule


@pytest.mark.parametrize("wrap", [Producer, LegacyProducer])
def test_any_dlpack_producer(xp, wrap):
    p, g = xp.array([0, 0]), xp.array([3, 4])
    opt = oc.SGD([wrap(p)], lr=wrap(xp.array(2)), momentum=0.9, max_grad_norm=1)
    references = sys.getrefcount(g)
    info = opt.step([wrap(g)])
    assert sys.getrefcount(g) == references
    assert_close(p, [-1.2, -1.6])
    assert float(torch.from_dlpack(info.grad_norm)) == 5
    assert int(torch.from_dlpack(opt.step_count)) == 1


def test_null_strides_and_a_byte_offset():
    base = np.zeros((3, 2), F32)
    oc.SGD(Edited(base[:2], strides=0, byte_offset=8), lr=1).step(np.ones((2, 2), F32))
    assert base.tolist() == [[0, 0], [-1, -1], [-1, -1]]


def test_pinned_memory_is_cpu_memory():
    assert oc.global_norm([Edited(np.array([3.0]), device=3), np.array([4.0])]) == 5


@pytest.mark.parametrize(
    ("edits", "error", "text"),
    [
        ({"flags": 1}, ValueError, "read-only"),
        ({"flags": 2}, ValueError, "read-only"),
        ({"major": 2}, TypeError, "DLPack 1"),
        ({"device": 8}, ValueError, "CPU or CUDA"),
        ({"data": 0}, ValueError, "no memory"),
    ],
)
def test_exports_that_cannot_be_stepped(edits, error, text):
    with pytest.raises(error, match=text):
        oc.SGD(Edited(np.ones(2), **edits))


def test_jax_arrays_are_read_but_never_written():
    g = jnp.array([3.0, 4.0])
    with pytest.raises(ValueError, match=r"params\[0\] cannot be written to: jax arrays"):
        oc.SGD([g])
    norm = oc.global_norm(g)
    assert isinstance(norm, jax.Array)
    assert (norm, norm.device) == (5, g.device)
    p = np.zeros(2, F32)
    oc.SGD(p, lr=1).step(jax.device_put(g.astype(jnp.bfloat16), jax.devices("cpu")[0]))
    assert p.tolist() == [-3, -4]


def test_a_backward_pass_through_stale_weights_fails():
    layer = torch.nn.Linear(2, 2)
    loss = (layer.weight**2).sum()
    opt = oc.SGD(layer.parameters())
    loss.backward(retain_graph=True)
    opt.step([p.grad for p in layer.parameters()])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_pointers_are_read_afresh():
    p = torch.nn.Parameter(torch.zeros(2, 3))
    opt = oc.SGD(p, lr=1, momentum=1)
    grad = torch.arange(6.0).view(2, 3)
    opt.step(grad)
    old, p.data = p.data, torch.zeros(3, 2).T
    opt.step(grad)
    assert torch.equal(p, -2 * grad)
    assert torch.equal(old, -grad)
    p.data = p.data.half()
    with pytest.raises(TypeError, match="must still be float32, got float16"):
        opt.step(grad)


def test_lazy_negation():
    negated = torch.tensor([1 + 2j]).conj().imag
    p = torch.zeros(1)
    oc.SGD(p, lr=1).step(negated)
    assert p.item() == 2
    with pytest.raises(ValueError, match="negated"):
        oc.SGD(negated)


def fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


def freed_tensor(offset):
    tensor = torch.ones(offset + 4)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make",
    [
        fake_tensor,
        lambda: freed_tensor(0),
        lambda: freed_tensor(5),
        lambda: freed_tensor(5_000_000),
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)),
        lambda: torch.ones(4, device="meta"),
        lambda: torch.ones(4).to_sparse(),
    ],
)
def test_tensors_without_plain_memory(make):
    bad = make()
    with pytest.raises((TypeError, ValueError), match=r"params\[0\]"):
        oc.SGD([bad])
    with pytest.raises((TypeError, ValueError), match=r"grads\[0\]"):
        oc.SGD([torch.ones(4)]).step([bad])


def test_torch_without_the_exchange_api():
    old = type("Old", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    p = torch.zeros(2).as_subclass(old).requires_grad_()
    oc.SGD(p, lr=1).step(torch.ones(2))
    assert p.tolist() == [-1, -1]


def test_inference_tensors():
    with torch.inference_mode():
        p = torch.zeros(2)
        oc.SGD(p, lr=1).step(torch.ones(2))
    assert p.tolist() == [-1, -1]


@pytest.fixture
def mesh_of_two():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_dtensors_are_stepped_in_their_local_shards(mesh_of_two):
    from torch.distributed.tensor import DTensor, Partial, Shard

    p, g = (DTensor.from_local(torch.full((2,), x), mesh_of_two, [Shard(0)]) for x in (0.0, 3.0))
    opt = oc.SGD([p], lr=1, max_grad_norm=1)
    with pytest.raises(ValueError, match="grad_norm"):
        opt.step([g])
    with pytest.raises(ValueError, match="shard"):
        oc.global_norm(g)
    with pytest.raises(TypeError, match="partial"):
        opt.step([DTensor.from_local(torch.ones(2), mesh_of_two, [Partial()])], grad_norm=6)
    version = p._version
    opt.step([g], grad_norm=6)
    assert p.to_local().tolist() == [-0.5, -0.5]
    assert p._version > version
