import numpy as np
import pytest
import torch
from batches import MAX_TOKENS, Batch, open_exchange, same
from microscaling import E2M1, from_nvfp4, to_nvfp4, untile
from ranks import on_devices, on_one_node, on_ranks

import moeferry
from moeferry._torch.fp8 import _to_mxfp8


def real_batch(ep, hidden=192, **sizes):
    """Its groups of channels differ in size by up to 2**12."""
    batch, random = Batch(ep, hidden=hidden, **sizes), torch.Generator().manual_seed(1)
    gains = 2.0 ** torch.randint(-8, 5, (len(batch.all_x), hidden // 16, 1), generator=random)
    batch.all_x = (torch.randn(*gains.shape[:2], 16, generator=random) * gains).flatten(1).bfloat16()
    batch.x = batch.all_x[batch.mine].to(ep.device)
    return batch


def as_bytes(array):
    return array.view(torch.uint8).cpu()


@on_devices
def test_nvfp4_with_one_global_scale_or_one_for_each_token(device):
    with open_exchange(device) as ep:
        batch = real_batch(ep)
        peaks = batch.all_x.float().abs().amax(1, keepdim=True)
        for everyones in (448 * 6 / peaks.amax(0, keepdim=True), 448 * 6 / peaks):
            mine = everyones if len(everyones) == 1 else everyones[batch.mine]
            got = ep.dispatch(batch.x, batch.ids, quantize="nvfp4", scales=mine.to(device))
            assert (got.x.dtype, got.scales.dtype) == (torch.float4_e2m1fn_x2, torch.int32)
            pairs, scales = to_nvfp4(batch.all_x, everyones)
            same(as_bytes(got.x), batch.expert_rows(pairs))
            same(as_bytes(got.scales), batch.expert_rows(scales))
            assert ep.empty(got).shape == (len(got.x), 192)
            error = from_nvfp4(pairs, scales, everyones) - batch.all_x
            assert error.norm() < 0.1 * batch.all_x.float().norm()


@on_one_node
def test_nvfp4_rounds_ties_to_even_saturates_and_shows_what_is_not_finite(device):
    ties = (E2M1[1:] + E2M1[:-1]) / 2
    x = torch.zeros(1, 80)
    x[0, :15] = torch.cat([ties, -ties, torch.tensor([6])])
    x[0, 16:18], x[0, 32], x[0, 48] = torch.tensor([1e6, 448]), float("nan"), float("inf")
    with open_exchange(device) as ep:
        ids, one = torch.tensor([ep.local_experts[:1]], device=device), torch.ones(1, 1, device=device)
        got = ep.dispatch(x.bfloat16().to(device), ids, quantize="nvfp4", scales=one)
        scales = as_bytes(got.scales)
        assert scales[0, 4:].tolist() == [0] * 4
        restored = from_nvfp4(as_bytes(got.x), scales[:, :5], 1)[0]
        assert restored[:7].tolist() == (-restored[7:14]).tolist() == [0, 1, 1, 2, 2, 4, 4]
        assert restored[16:18].tolist() == [6 * 448, 448]
        assert restored.isnan().tolist() == [32 <= i < 64 for i in range(80)]


@on_devices
def test_mxfp8_has_the_bits_of_pytorchs_arithmetic(device):
    with open_exchange(device) as ep:
        batch = real_batch(ep, hidden=256)
        got = ep.dispatch(batch.x, batch.ids, quantize="mxfp8")
        rows, exponents = _to_mxfp8(batch.all_x)
        assert got.x.dtype == rows.dtype
        same(as_bytes(got.x), batch.expert_rows(as_bytes(rows)))
        same(as_bytes(got.scales), batch.expert_rows(exponents))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_formats_and_their_tiles_have_the_bits_of_torchaos(dtype):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    random = torch.Generator().manual_seed(2)
    gains = 2.0 ** torch.randint(-4, 5, (200, 24, 1), generator=random)
    x = (torch.randn(200, 24, 16, generator=random) * gains).flatten(1).to(dtype)
    # torchao divides by the global scale, which is exact only for a power of two. It takes no FP16.
    scale, wide = torch.tensor([[32.0]]), x.float()
    expected = {
        "nvfp4": nvfp4_tensor.nvfp4_quantize(wide, per_tensor_scale=1 / scale),
        "mxfp8": mx_tensor.to_mx(wide, torch.float8_e4m3fn, 32, mx_tensor.ScaleCalculationMode.RCEIL),
    }
    (group,) = moeferry.Group.threads(1)
    with moeferry.Exchange(group, num_experts=1, hidden=384, top_k=1, max_tokens=200, device="cpu") as ep:
        for name, (scales, rows) in expected.items():
            options = {"quantize": name, "scales": scale if name == "nvfp4" else None}
            got = ep.dispatch(x, torch.zeros(200, 1, dtype=torch.int64), **options)
            same(as_bytes(got.x), as_bytes(rows))
            same(as_bytes(got.scales), as_bytes(scales))
            tiled = ep.dispatch(x[:128], torch.zeros(128, 1, dtype=torch.int64), tiled_scales=True, **options)
            same(as_bytes(tiled.scales).flatten(), utils.to_blocked(as_bytes(scales)[:128]))


@pytest.mark.parametrize("layout", ["slab", "expert", "rank"])
@on_devices
def test_tiled_scales_hold_what_rows_of_scales_hold(device, layout):
    with open_exchange(device, max_tokens=150) as ep:
        batch = real_batch(ep, tokens=(150, 0, 140), experts=4)
        one = torch.ones(1, 1, device=device)
        options = {"layout": layout, "num_experts": 4, "alignment": 128 if layout == "expert" else 1}
        for payload in ({"quantize": "nvfp4", "scales": one}, {"scales": batch.x[:, :5].float()}):
            plain = ep.dispatch(batch.x, batch.ids, **payload, **options)
            tiled = ep.dispatch(batch.x, batch.ids, tiled_scales=True, **payload, **options)
            *slabs, rows, words = plain.scales.shape
            assert tiled.scales.shape == (*slabs, -(-rows // 128), words, 32, 4) and rows > 128
            counts = plain.host_counts if slabs else [rows]
            pairs = (each.view(len(counts), -1, words) for each in (untile(tiled.scales), plain.scales))
            for actual, expected, count in zip(*pairs, counts, strict=True):
                same(actual[:count], expected[:count])


@on_ranks
def test_nvfp4_in_numpy_and_under_the_compiler():
    with open_exchange("cpu") as ep:
        batch, one = real_batch(ep), torch.ones(1, 1)
        x = batch.x.half()
        expected = batch.expert_rows(to_nvfp4(batch.all_x.half(), one)[0])
        got = ep.dispatch(x.numpy(), batch.ids.numpy(), quantize="nvfp4", scales=one.numpy())
        same(torch.from_numpy(got.x.view(np.uint8)), expected)

        def shapes(quantize, scales):
            got = ep.dispatch(x, batch.ids, quantize=quantize, scales=scales, host_wait=False)
            return got.x.shape, got.x.dtype, got.scales.shape, got.scales.dtype

        for payload in (("nvfp4", one), ("mxfp8", None)):
            assert torch.compile(shapes, backend="eager", fullgraph=True)(*payload) == shapes(*payload)


@on_one_node
def test_a_failed_repeat_leaves_a_scale_of_nan_in_each_row(device):
    with open_exchange(device, split_tokens=MAX_TOKENS) as ep:
        batch, one = real_batch(ep), torch.ones(1, 1, device=device)
        handles = [ep.dispatch(batch.x, batch.ids).handle for _ in range(2)]
        pending = ep.start_dispatch(batch.x, handle=handles[ep.rank == 0], quantize="nvfp4", scales=one)
        with pytest.raises(moeferry.Mismatch):
            pending.finish()
            ep.check()
        scales = pending.result.scales.view(torch.float8_e4m3fn).float()
        assert scales.numel() and scales[:, 0].isnan().all()


@on_ranks
def test_what_microscaling_refuses():
    with open_exchange("cpu", zero_copy_slots=1) as ep:
        batch, one = real_batch(ep, tokens=(3, 3, 3)), torch.ones(1, 1)
        x, nvfp4 = batch.x, {"quantize": "nvfp4", "scales": one}
        for words, rows, options in [
            ("needs its global scale", x, {"quantize": "nvfp4"}),
            ("global scale of NVFP4", x, {**nvfp4, "scales": torch.ones(2, 1)}),
            ("global scale of NVFP4", x, {**nvfp4, "scales": one.half()}),
            ("bfloat16 or float16", x.float(), nvfp4),
            ("in pairs", x[:, :7], nvfp4),
            ("with tiled_scales", x, {"tiled_scales": True}),
            ("4-byte dtype", x, {"tiled_scales": True, "scales": x}),
            ("excludes", x, {**nvfp4, "tiled_scales": True, "zero_copy": True}),
            ("excludes", x, {**nvfp4, "tiled_scales": True, "column_major_scales": True}),
        ]:
            with pytest.raises(moeferry.InvalidArgument, match=words):
                ep.dispatch(rows, batch.ids, **options)
