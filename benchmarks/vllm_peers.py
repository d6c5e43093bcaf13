"""Machete and Marlin from vLLM 0.36, set up as its MacheteLinearKernel and MarlinLinearKernel are.

Only the compiled operators are imported, since vLLM's layers take many seconds to load. Marlin's
float16 kernels and its repacking reach Hopper as PTX 9.2, which needs a driver for CUDA 13.2.
"""

import torch
import vllm._C_stable_libtorch  # noqa: F401
from int4_checkpoint import as_words, checkpoint
from torch.nn.functional import pad
from vllm.scalar_type import scalar_types

from anygemm.bench import Rival

MARLIN_BLOCKS_PER_SM = 4


def rivals(operands):
    held = checkpoint(operands)
    # Machete takes only whole tiles, and Marlin would pad N and then copy its result.
    if held is None or operands.workload.n % 128 or operands.workload.k % 64:
        return {}
    kind = scalar_types.uint4b8 if held.zero_points is None else scalar_types.uint4
    return {peer.__name__.title(): peer(operands, held, kind.id) for peer in (machete, marlin)}


def machete(operands, held, kind):
    x, scales = operands.x, held.scales.T.contiguous()
    words = torch.ops._C.machete_prepack_B(held.words.T, x.dtype, kind, x.dtype)
    zeros = None if held.zero_points is None else (-scales * held.zero_points.T).contiguous()

    def call(words, scales, zeros):
        return torch.ops._C.machete_mm(
            x, words, kind, None, scales, zeros, held.group_size, None, None, None
        )

    return _cold(operands, call, words, scales, zeros)


def marlin(operands, held, kind):
    """K is padded to whole groups, and so each call pads the activations too."""
    x, (n, groups) = operands.x, held.scales.shape
    (m, k), padded_k = x.shape, groups * held.group_size
    words = pad(held.words, (0, (padded_k - k) // 8)).T.contiguous()
    words = torch.ops._C.gptq_marlin_repack(words, padded_k, n, 4)
    scales = _interleaved(held.scales.T, 8, 8)
    if held.zero_points is None:
        zeros = words.new_empty(0)
    else:
        zeros = as_words(_interleaved(_interleaved(held.zero_points.T, 8, 8), 4, 2))
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    locks = words.new_zeros(sms * MARLIN_BLOCKS_PER_SM)
    options = {"use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}

    def call(words, scales, zeros):
        a = x if padded_k == k else pad(x, (0, padded_k - k))
        return torch.ops._C.marlin_gemm(
            a, None, words, None, scales, None, zeros, locks, kind, m, n, padded_k, **options
        )

    return _cold(operands, call, words, scales, zeros)


def _interleaved(matrix, rows, columns):
    """Transposes each run of `rows * columns` entries, which gives Marlin's fragment order."""
    return matrix.reshape(-1, rows, columns).mT.reshape(matrix.shape).contiguous()


def _cold(operands, call, *tensors):
    """Gives the peer as many copies of its weights as we have of ours."""
    more = operands.copies(operands.b, lambda: [x if x is None else x.clone() for x in tensors])
    copies = [tensors, *more[1:]]
    return Rival(lambda i: call(*copies[i]), len(copies))
