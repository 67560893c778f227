"""Every op and loss in one graph, against the same code run eagerly."""

import pytest
import torch
from torch._dynamo import config as dynamo_config

import keyrow as kr
from keyrow import losses, ops
from tests.versions import has


def everything(rows, weights, index, offsets, backend):
    count, tiles = rows.shape[0], {"bs": [offsets.shape[0] - 1], "tile_len": [2]}
    entries, options = rows[index], {"backend": backend}
    return [
        ops.scatter_sum(entries, index, count, **options),
        ops.scatter_mean(entries, index, count, **options),
        ops.scatter_max(entries * weights[:, None], index, count, **options),
        ops.scatter_logsumexp(entries, index, count, **options).clamp(min=-9),
        ops.scatter_softmax(weights, index, count, **options),
        ops.ragged_embedding_segment_reduce(rows, weights, index, offsets, "sqrtn", **options),
        ops.ragged_embedding_segment_reduce(rows, None, index, offsets, "tile", tiles, **options),
        ops.sparse_embedding_segment_reduce(rows, weights, index, index, count, "max", **options),
        ops.segment_sum_sparse(rows, weights, index, index, count, **options),
        ops.weight_norm_sparse(rows, weights, index, count, **options),
        losses.jrc_loss(entries, index % 2, index // 2),
        losses.listwise_rank_loss(weights, index % 2, lengths=offsets.diff()),
        ops.merge_offsets([offsets, offsets]),
        ops.ids_encode([index, index], [0, 100]),
        ops.jagged_segment_ids(offsets.diff()),
        *ops.unique(index),
        *ops.ids_partition(index, 64, 2),
    ]


@pytest.fixture
def sizes_from_values():
    """From torch 2.10, `fullgraph=True` allows them by itself."""
    with dynamo_config.patch(capture_dynamic_output_shape_ops=not has("torch", "2.10")):
        yield


@pytest.mark.parametrize("backend_name", ["auto", "torch"])
def test_ops_compile_without_a_graph_break(backend_name, sizes_from_values):
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for size in 6, 9:  # the second size makes the shapes symbolic
        inputs = [torch.randn(size, 2, requires_grad=True), torch.rand(size, requires_grad=True)]
        rest = torch.randint(size, (size,)), torch.tensor([0, 2, 2, size]), backend_name
        results = []
        for function in compiled, everything:
            outputs = function(*inputs, *rest)
            total = sum(out.square().sum() for out in outputs if out.requires_grad)
            results.append([*outputs, *torch.autograd.grad(total, inputs)])
        torch.testing.assert_close(*results)


def test_a_compiled_op_still_checks_its_index():
    compiled = torch.compile(ops.scatter_sum, fullgraph=True, backend="aot_eager")
    with pytest.raises(kr.KeyrowError, match=r"index\[0\] is 5"):
        compiled(torch.ones(1), torch.tensor([5]), 2)
