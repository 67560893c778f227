"""A converted model can be frozen."""

import pytest
import torch
from torch.testing import assert_close

import keyrow as kr
from tests.torchrec.models import KEYS, bag_collection, converted_copy, dlrm, inputs, jagged


def test_a_frozen_conversion_gives_what_the_original_does():
    original = dlrm().eval()
    frozen = kr.freeze(converted_copy(original))
    assert_close(frozen(*inputs()), original(*inputs()))
    with pytest.raises(kr.KeyrowError, match=r"KeyedJaggedTensor.*`lookup`"):
        torch.export.export(frozen, inputs())


def test_its_lookup_is_exported():
    def tuples(batch):
        return {key: (batch[key].values(), batch[key].lengths()) for key in KEYS}

    original, example, batch = bag_collection(), tuples(jagged()), jagged(seed=1, size=9)
    lookup = kr.freeze(converted_copy(original)).lookup
    program = torch.export.export(lookup, (example,), dynamic_shapes=kr.dynamic_shapes(example))
    pooled = program.module()(tuples(batch))
    assert_close(torch.cat(list(pooled.values()), 1), original(batch).values())
