"""What a vLLM worker needs to run the tests. Naming `Probes` as its extension imports this file.

The wheel on PyPI is built for CUDA and lacks four of vLLM's CPU operators, so PyTorch stands in.
"""

import torch
from vllm import _cpu_ops


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, head size]."""
    size, is_live = key_cache.shape[2], slots >= 0
    block, row = slots[is_live] // size, slots[is_live] % size
    key_cache[block, :, row] = key[: len(slots)][is_live]
    value_cache[block, :, row] = value[: len(slots)][is_live]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    starts, window, sinks = query_start_loc.tolist(), options["sliding_window"], options["s_aux"]
    for request, length in enumerate(seq_lens.tolist()):
        tokens = slice(starts[request], starts[request + 1])
        q = query[tokens].transpose(0, 1).float()
        blocks = options["block_table"][request, : -(-length // key_cache.shape[2])].long()
        k, v = (_history(cache[blocks], length, len(q)) for cache in (key_cache, value_cache))
        back = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        is_hidden = (back < 0) | (back >= (window if window > 0 else length))
        scores = (q @ k.mT * options["scale"]).masked_fill(is_hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], -1)
        output[tokens] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def _history(blocks, length, heads):
    by_head = blocks.transpose(0, 1).flatten(1, 2)[:, :length].float()
    return by_head.repeat_interleave(heads // len(by_head), 0)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend


class Probes:
    def kernels_compiled(self):
        from anygemm.backends.cpu import backend

        return backend._kernels.get.cache_info().misses

    def matrices(self):
        """Names the parameters with several axes, which are dense, and the packed weights."""
        model = self.get_model()
        dense = [name for name, x in model.named_parameters() if x.ndim > 1 and "bias" not in name]
        return dense, [name for name, x in model.named_modules() if getattr(x, "layout", "")]
