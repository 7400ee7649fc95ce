import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo.errors import SyncError
from swift_omni_grpo.weight_sync import buckets
from swift_omni_grpo.weight_sync.load_tracer import LoadTracer

CPU = torch.device("cpu")


def tensors():
    generator = torch.Generator().manual_seed(0)
    return [
        ("odd", torch.randn(3, 7, generator=generator).bfloat16()),
        ("transposed", torch.randn(40, 9, generator=generator).T),
        ("scalar", torch.tensor(2.5)),
        ("counts", torch.arange(100)),
    ]


def test_tensors_of_any_layout_come_through():
    entries, buffer = buckets.pack(tensors(), CPU)
    buckets.verify(entries, buffer)
    for (name, sent), (same_name, arrived) in zip(tensors(), buckets.unpack(entries, buffer), strict=True):
        assert name == same_name and sent.dtype == arrived.dtype and torch.equal(sent, arrived)


@given(st.data())
def test_any_flipped_bit_is_found_and_its_tensor_named(data):
    entries, buffer = buckets.pack(tensors(), CPU)
    entry = data.draw(st.sampled_from(entries))
    buffer[entry["start"] + data.draw(st.integers(0, entry["bytes"] - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(SyncError, match=f": {entry['name']} arrived damaged"):
        buckets.verify(entries, buffer)


def test_swapped_blocks_are_found():
    entries, buffer = buckets.pack(tensors()[1:2], CPU)
    buffer[:512] = buffer[:512].roll(256)
    with pytest.raises(SyncError):
        buckets.verify(entries, buffer)


def test_buckets_keep_the_order_and_the_limit():
    items = [(str(size), torch.zeros(size, dtype=torch.uint8)) for size in (4, 5, 30, 2, 8, 1)]
    assert [[name for name, _ in run] for run in buckets.split(items, 10)] == [["4", "5"], ["30"], ["2", "8"], ["1"]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_tracer_sees_what_reaches_a_parameter_by_any_road(mode):
    shapes = {"plain": (2, 2), "shard": (1, 2), "converted": (2, 2), "one": (1,), "untouched": (2, 2), "zeroed": (2,)}
    model = torch.nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
    names = ["plain", "shard", "converted", "one", "skipped", "only looked at"]
    sources = buckets.unpack(*buckets.pack([(name, torch.ones(1 if name == "one" else (2, 2))) for name in names], CPU))
    given_ = dict(sources)
    with mode(), LoadTracer(model, sources) as tracer:
        model["plain"].data.copy_(given_["plain"])
        model["shard"].data.copy_(given_["shard"].narrow(0, 1, 1))
        model["converted"].data[:] = given_["converted"].T.contiguous().double().exp()
        model["one"].data.fill_(given_["one"].item())
        given_["only looked at"].double().sum()
        model["zeroed"].data.copy_(torch.zeros(2))
    assert tracer.loaded == tracer.written == {"plain", "shard", "converted", "one"}
