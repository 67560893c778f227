"""Small TorchRec models and batches, and what compares them with their conversions."""

import copy

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN

import keyrow as kr
from keyrow.integrations.torchrec import convert

ROWS, DIM = 20, 4
KEYS = ["user", "item", "history", "tags"]
MODELS = {
    "dlrm": lambda bags: DLRM(bags, 3, [8, DIM], [8, 1]),
    "dcn": lambda bags: DLRM_DCN(bags, 3, [8, DIM], [8, 1], 2, 2),
    "deepfm": lambda bags: SimpleDeepFMNN(3, bags, 8, 5),
}


def bag_collection(device=None, is_weighted=False, **settings):
    # Torch has no weighted mean.
    tags = PoolingType.SUM if is_weighted else PoolingType.MEAN
    configs = [
        EmbeddingBagConfig(ROWS, DIM, "users", feature_names=["user"], **settings),
        EmbeddingBagConfig(ROWS, DIM, "goods", feature_names=["item", "history"], **settings),
        EmbeddingBagConfig(ROWS, DIM, "tags", pooling=tags, **settings),
    ]
    return EmbeddingBagCollection(configs, is_weighted, device and torch.device(device))


def sequence_collection(device=None, **options):
    configs = [
        EmbeddingConfig(ROWS, DIM, "goods", feature_names=["item", "history"]),
        EmbeddingConfig(ROWS, DIM, "long", feature_names=["history"]),
    ]
    return EmbeddingCollection(configs, device and torch.device(device), **options)


def dlrm(device=None):
    return MODELS["dlrm"](bag_collection(device))


def jagged(seed=0, size=6, keys=KEYS, weighted=False, dtype=torch.int64, strides=None):
    """With `strides`, each key has so many bags, of which `size` are picked for the examples."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (sum(strides or [size] * len(keys)),), generator=random)
    values = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    weights = torch.randn(len(values), generator=random) if weighted else None
    options = {}
    if strides:
        picks = torch.stack([torch.randint(s, (size,), generator=random) for s in strides])
        options = {"stride_per_key_per_rank": [[s] for s in strides]}
        options["inverse_indices"] = list(keys), picks
    return KeyedJaggedTensor(list(keys), values.to(dtype), weights, lengths.to(dtype), **options)


def inputs(seed=0, weighted=False):
    dense = torch.randn(6, 3, generator=torch.Generator().manual_seed(seed))
    return dense, jagged(seed, weighted=weighted)


def converted_copy(model):
    return convert(copy.deepcopy(model))


def optimizers_for(model, kind="Adagrad", **settings):
    settings = {"lr": 0.1, **settings}
    has_tables = any(isinstance(part, kr.Table) for part in model.modules())
    for_tables = [getattr(kr.optim, kind)(model, **settings)] if has_tables else []
    return [getattr(torch.optim, kind)(model.parameters(), **settings), *for_tables]


def train(model, optimizers, seeds, weighted=False):
    """A step on the mean loss of each list of batches. Gives the outputs."""
    outputs = []
    for step in seeds:
        outputs.append(torch.cat([model(*inputs(seed, weighted)) for seed in step]))
        (outputs[-1] - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return outputs


def rows_of(table):
    rows, found = table.read(torch.arange(len(table)))
    assert found.all()
    return rows


def weights_of(model):
    """A converted model's `state_dict`, as TorchRec's would be."""
    state = {name: value for name, value in model.state_dict().items() if "lookup." not in name}
    for path, module in model.named_modules():
        for holder in "embedding_bags", "embeddings":
            for name, table in getattr(module, holder, {}).items():
                state[f"{path}.{holder}.{name}.weight".lstrip(".")] = rows_of(table)
    return state


def assert_same_weights(converted, original, **tolerances):
    torch.testing.assert_close(weights_of(converted), dict(original.state_dict()), **tolerances)
