"""Q, K and V from every layer of a real model give that model's own attention output."""

import pytest
import warpcell

# Of each layer's largest output. In bf16, both results carry a rounding of their own.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2**-6}


@pytest.fixture(scope="module", params=list(TOLERANCE))
def captured(request, need, pytestconfig):
    torch, saved = need("torch"), pytestconfig.getoption("layers")
    import smollm

    dtype = getattr(torch, request.param)
    if saved is None:
        need("transformers")
    layers = smollm.load(saved) if saved else smollm.capture(dtype)
    if layers[0].q.dtype != dtype:
        pytest.skip(f"the saved layers are not {request.param}")
    return layers, TOLERANCE[request.param]


def test_every_layer(pytorch, captured):
    torch, (layers, tolerance), page = pytorch.torch, captured, 16
    assert len(layers) == 30
    for index, layer in enumerate(layers):
        q, k, v, expected = (tensor.to(pytorch.device) for tensor in layer)
        with torch.device(pytorch.device):
            table = torch.arange(len(k) // page, -1, -1, dtype=torch.int32)
            k_cache, v_cache = torch.full((2, len(table), page, *k.shape[1:]), torch.nan, dtype=k.dtype)
            positions = torch.arange(len(k), dtype=torch.int32)
        warpcell.append_kv(k, v, k_cache, v_cache, table[positions // page] * page + positions % page)
        lengths = positions[-len(q) :] + 1
        as_steps = warpcell.decode_attention(q, k_cache, v_cache, table.expand(len(q), -1), lengths)
        as_prompt = warpcell.decode_attention(q[None], k_cache, v_cache, table[None], lengths[-1:])[0]
        limit = tolerance * float(expected.abs().max())
        for out in as_steps, as_prompt:
            torch.testing.assert_close(out, expected, rtol=0, atol=limit, msg=f"layer {index}: {{}}".format)
            assert (out - expected).float().norm() < tolerance / 2 * expected.float().norm(), f"layer {index}"
