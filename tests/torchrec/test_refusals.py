"""What cannot be converted faithfully is refused by name, and the model stays as it was."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, optim, quant
from torchrec.distributed import DistributedModelParallel
from torchrec.modules import feature_processor, feature_processor_, mc_modules
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy, QuantConfig
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from keyrow import errors
from keyrow.integrations.torchrec import convert
from tests import ranks
from tests.torchrec.models import bag_collection, dlrm, sequence_collection


def configs():
    return [EmbeddingBagConfig(8, 4, "t", feature_names=["f"])]


def plain(**options):
    return EmbeddingBagCollection(configs(), **options)


def changed(change):
    change(collection := plain(), collection.embedding_bags["t"])
    return collection


def beside(attribute):
    holder = nn.Sequential(plain())
    holder.other = attribute(holder[0])
    return holder


def processed():
    weights = feature_processor_.PositionWeightedModuleCollection({"f": 3})
    return FeatureProcessedEmbeddingBagCollection(plain(is_weighted=True), weights)


def managed():
    policy = mc_modules.LFU_EvictionPolicy()
    module = mc_modules.MCHManagedCollisionModule(8, torch.device("cpu"), policy, 1)
    bags = plain()
    collisions = mc_modules.ManagedCollisionCollection({"t": module}, bags.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(bags, collisions)


def quantized():
    observer = torch.quantization.PlaceholderObserver.with_args
    collection = plain()
    collection.qconfig = QuantConfig(observer(dtype=torch.float), observer(dtype=torch.qint8))
    return quant.EmbeddingBagCollection.from_float(collection)


def pruned():
    pruner = nn.Module()
    pruner.table_name_to_unpruned_hash_sizes = {"t": 8}
    return ITEPEmbeddingBagCollection(plain(), pruner)


class Doubling(EmbeddingBagCollection):
    def forward(self, features):
        return super().forward(features).values() * 2


CASES = [
    ("FeatureProcessedEmbeddingBagCollection.*feature processor", processed),
    ("feature processor", lambda: feature_processor.PositionWeightedProcessor({"f": 3})),
    ("manages collisions", managed),
    ("prunes rows", pruned),
    ("torchrec.quant", quantized),
    ("Fused", lambda: FusedEmbeddingBagCollection(configs(), torch.optim.SGD, {"lr": 0.1})),
    ("Doubling.*own forward", lambda: Doubling(configs())),
    ("own forward", lambda: changed(lambda c, _: setattr(c, "forward", print))),
    ("own norm", lambda: changed(lambda c, _: c.add_module("norm", nn.LayerNorm(4)))),
    ("own count", lambda: changed(lambda c, _: c.register_buffer("count", torch.ones(1)))),
    ("hooks", lambda: changed(lambda c, _: c.register_forward_hook(print))),
    ("hooks", lambda: changed(lambda c, _: c.register_state_dict_pre_hook(print))),
    ("hooks", lambda: changed(lambda _, bag: bag.register_full_backward_hook(print))),
    ("hooks", lambda: changed(lambda _, bag: bag.weight.register_hook(print))),
    ("hooks", lambda: changed(lambda _, b: b.weight.register_post_accumulate_grad_hook(print))),
    ("padding_idx=0 for the table 't'", lambda: changed(lambda _, b: setattr(b, "padding_idx", 0))),
    ("max_norm=1", lambda: changed(lambda _, bag: setattr(bag, "max_norm", 1))),
    (
        "ParametrizedEmbeddingBag",
        lambda: changed(lambda _, b: parametrize.register_parametrization(b, "weight", nn.Tanh())),
    ),
    ("unlike its configs", lambda: changed(lambda c, bag: c.embedding_bags.update({"u": bag}))),
    ("eviction", lambda: bag_collection(virtual_table_eviction_policy=CountBasedEvictionPolicy())),
    ("compiled", lambda: torch.compile(plain(), backend="eager")),
    ("as 'bad.other'", lambda: beside(lambda c: c.embedding_bags["t"].weight)),
    ("as 'bad.other.weight'", lambda: beside(lambda c: c.embedding_bags["t"])),
    ("as 'bad.other'", lambda: beside(lambda c: [c])),
    ("as 'bad.other'", lambda: beside(lambda c: c.forward)),
    ("as 'bad.kept'", lambda: changed(lambda c, bag: setattr(c, "kept", [bag.weight]))),
]


@pytest.mark.parametrize(("message", "make"), CASES, ids=[message for message, _ in CASES])
def test_a_refusal_names_the_module_and_changes_nothing(message, make):
    model = nn.ModuleDict({"good": sequence_collection(), "bad": make()})
    before = list(model.modules())
    with pytest.raises(errors.InvalidValueError, match=f"cannot convert 'bad.*{message}"):
        convert(model)
    assert list(model.modules()) == before


def convert_wrapped():
    sharded = DistributedModelParallel(dlrm("meta"), device=torch.device("cpu"))
    for model, message in [
        (sharded, r"the model \(DistributedModelParallel\).*keyrow.shard"),
        (sharded.module, r"'sparse_arch.embedding_bag_collection' \(ShardedEmbeddingBagCollection"),
        (DistributedDataParallel(dlrm()), "then wrap in DDP"),
    ]:
        with pytest.raises(errors.InvalidValueError, match=message):
            convert(model)


def test_sharded_and_wrapped_models_are_refused():
    ranks.run(2, convert_wrapped)


def test_only_a_module_is_taken():
    with pytest.raises(errors.InvalidTypeError, match="not list"):
        convert([plain()])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "settings", "advice"),
    [
        (torch.optim.SGD, {"lr": 0.5}, r"kr.optim.SGD\(model, lr=0.5\), and"),
        (optim.RowWiseAdagrad, {"eps": 0.1}, r"kr.optim.RowwiseAdagrad\(model, eps=0.1\)"),
        (optim.Adam, {"lr": 1, "beta1": 0.5}, r"Adam\(model, lr=1\), which has no beta1"),
        (optim.LAMB, {"lr": 1}, "kr.optim has no LAMB"),
    ],
)
def test_an_optimizer_in_backward_warns_with_its_equivalent(kind, settings, advice):
    model = nn.Sequential(collection := bag_collection())
    optim.apply_optimizer_in_backward(kind, list(collection.parameters())[1:], settings)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        convert(model)
    assert model[0] is collection
    with pytest.warns(UserWarning, match=rf"\['goods', 'tags'\].*{advice}"):
        convert(model)
    assert model[0] is not collection


def test_keyrow_imports_no_torchrec_and_says_what_to_install():
    program = """
import sys
import keyrow as kr
from keyrow import errors
kr.Embeddings, kr.optim, kr.save
assert "torchrec" not in sys.modules
sys.modules["torchrec"] = None
try:
    import keyrow.integrations.torchrec
except errors.MissingDependencyError as error:
    print(error)
"""
    assert "install torchrec" in subprocess.check_output([sys.executable, "-c", program], text=True)
