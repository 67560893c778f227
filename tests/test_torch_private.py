"""Each private name of torch still does what keyrow takes it to do.

After an upgrade of torch, a failure here names the line of `torch_private.py` to mend.
"""

import ast
import ctypes
import re
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from keyrow import torch_private as private
from tests import ranks
from tests.versions import has, needs

SOURCE = Path(private.__file__)
# Torch has these too, but in keyrow they name things of its own.
COINCIDENCES = {"_buffers", "_check", "_indices", "_values"}


def linear():
    return nn.Linear(1, 1)


def sgd(**settings):
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1, **settings)


def names_in(path):
    """Attributes, definitions, imports and the parts of whole strings."""
    nodes = ast.walk(ast.parse(path.read_text()))
    fields = "attr", "name", "module", "value"
    texts = (getattr(node, field, None) for node in nodes for field in fields)
    return {part for text in texts if isinstance(text, str) for part in text.split(".")}


def private_among(names):
    return {name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)}


def test_no_other_module_names_what_is_private_to_torch():
    inherited = private_among([*dir(linear()), *dir(sgd())])
    torchs = {*inherited, *dir(torch.Tensor), *dir(torch), *dir(dist)}
    constants = [value for value in vars(private).values() if isinstance(value, str)]
    known = inherited | (private_among(names_in(SOURCE)) & torchs) | private_among(constants)
    found = {
        path.name: names
        for path in SOURCE.parent.rglob("*.py")
        if path != SOURCE and (names := (names_in(path) & known) - COINCIDENCES)
    }
    assert found == {}


def test_no_other_module_imports_from_a_private_part_of_torch():
    pattern = re.compile(r"^ *(from|import) torch\b.*[. ]_[a-zA-Z]", re.M)
    assert [p for p in SOURCE.parent.rglob("*.py") if pattern.search(p.read_text())] == [SOURCE]


def test_each_name_has_a_test_here():
    defined = set()
    for node in ast.parse(SOURCE.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            defined |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert {name for name in defined - tested if not name.startswith("_")} == {"T"}


class TestModules:
    def test_the_dicts_of_members(self):
        model = nn.Sequential(norm := nn.BatchNorm1d(1))
        assert private.submodules_of(model) == {"0": norm}
        assert private.submodules_of(model) is vars(model)[private.SUBMODULES]
        assert private.parameters_of(norm)["weight"] is norm.weight
        assert private.buffers_of(norm)["running_mean"] is norm.running_mean

    def test_converting_is_what_to_calls(self):
        class Doubling(nn.Linear):
            @private.named(private.CONVERTING)
            def own(self, function, recurse=True):
                return private.convert(super(), lambda tensor: 2 * function(tensor), recurse)

        weight = (layer := Doubling(1, 1)).weight.item()
        nn.Sequential(layer).to(torch.float64)
        assert (layer.weight.item(), layer.weight.dtype) == (2 * weight, torch.float64)
        assert not hasattr(layer, "own")

    def test_saving_and_loading_are_what_the_state_dict_calls(self):
        class Renaming(nn.Linear):
            @private.named(private.SAVING)
            def save(self, destination, prefix, keep_vars):
                destination[prefix + "stored"] = self.weight.detach()

            @private.named(private.LOADING)
            def load(self, state, prefix, metadata, strict, missing, unexpected, errors):
                renamed = {prefix + "weight": state[prefix + "stored"]}
                outcome = missing, unexpected, errors
                private.load_entries(super(), renamed, prefix, metadata, strict, *outcome)

        first, second = nn.Sequential(Renaming(1, 1)), nn.Sequential(Renaming(1, 1))
        assert list(first.state_dict()) == ["0.stored"]
        assert second.load_state_dict(first.state_dict(), strict=False).missing_keys == ["0.bias"]
        assert second[0].weight == first[0].weight

    def test_the_key_of_extra_state(self):
        class Extra(nn.Module):
            def get_extra_state(self):
                return 1

        assert Extra().state_dict() == {private.EXTRA_STATE: 1}

    @pytest.mark.parametrize(
        ("hook", "is_forward"),
        [
            ("forward_hook", True),
            ("forward_pre_hook", True),
            ("full_backward_hook", False),
            ("state_dict_pre_hook", False),
        ],
    )
    def test_hooks(self, hook, is_forward):
        layer = linear()
        assert (private.has_forward_hooks(layer), private.has_any_hooks(layer)) == (False, False)
        getattr(layer, f"register_{hook}")(print)
        assert private.has_forward_hooks(layer) == is_forward
        assert private.has_any_hooks(layer)

    def test_hooks_before_loading(self):
        layer = linear()
        assert not private.load_pre_hooks_of(layer)
        layer.register_load_state_dict_pre_hook(print)
        assert len(private.load_pre_hooks_of(layer)) == 1

    def test_what_compile_wraps(self):
        wrapper = torch.compile(layer := linear(), backend="eager")
        assert type(wrapper).__name__ == private.COMPILED_CLASS
        assert dict(wrapper.named_children()) == {private.COMPILED: layer}
        assert private.uncompiled(wrapper) is private.uncompiled(layer) is layer

    def test_what_activation_checkpointing_adds_to_a_name(self):
        model = nn.Sequential(checkpoint_wrapper(linear()))
        names = [name for name, _ in model.named_parameters()]
        assert list(map(private.key_of, names)) == list(model.state_dict()) != names


class TestTensors:
    def test_versions_and_bases(self):
        view = (tensor := torch.ones(2))[1:]
        view += 1
        assert private.version_of(tensor) == private.version_of(torch.ones(2)) + 1
        assert private.base_of(view) is tensor
        assert private.base_of(tensor) is None
        with torch.inference_mode():
            assert private.version_of(torch.ones(1).add_(1)) == 0

    def test_hook_count(self):
        tensor = 2 * torch.ones(1, requires_grad=True)
        assert private.hook_count(tensor) == 0
        tensor.register_hook(print)
        assert private.hook_count(tensor) == 1

    @pytest.mark.parametrize("make", [lambda: torch.ones(2), lambda: torch.ones(3)[1:]])
    def test_shared_memory(self, make):
        tensor = make()
        assert not private.is_memory_shared(tensor)
        other = tensor.detach()
        assert private.is_memory_shared(tensor)
        del other
        assert not private.is_memory_shared(tensor)

    def test_the_parts_of_a_sparse_tensor(self):
        tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)
        assert [part.tolist() for part in private.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]

    def test_pytree(self):
        uses = re.compile(r"\bpytree\.(\w+)")
        used = {name for p in SOURCE.parent.rglob("*.py") for name in uses.findall(p.read_text())}
        assert "register_pytree_node" in used
        assert [name for name in used if not hasattr(private.pytree, name)] == []
        assert private.pytree.tree_map(str, {"a": (1, 2)}) == {"a": ("1", "2")}

    def test_the_library_leads_to_torchs_openmp(self):
        if "OpenMP" not in torch.__config__.parallel_info().partition("parallel backend")[2]:
            pytest.skip("this build of torch has no OpenMP")
        assert hasattr(ctypes.CDLL(private.LIBRARY_PATH), "omp_get_max_threads")


class Triple(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda tensor: 3 * tensor)
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: 3 * gradient)


class TestAutograd:
    def test_apply(self):
        private.apply(Triple, tensor := torch.ones((), requires_grad=True)).backward()
        assert tensor.grad == 3
        assert torch.func.grad(lambda given: private.apply(Triple, given))(torch.ones(())) == 3

    def test_after_backward(self):
        leaf, seen = torch.ones((), requires_grad=True), []
        result = 2 * leaf
        result.register_hook(lambda _: private.after_backward(lambda: seen.append(leaf.grad)))
        result.backward()
        assert seen == [2]

    def test_what_a_backward_is_for(self):
        def look(_):
            is_plain = private.is_plain_backward()
            accumulates = is_plain or private.will_accumulate(first)
            seen.append((private.is_in_backward(), is_plain, accumulates))

        first, second, seen = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
        (result := first + second).register_hook(look)
        for inputs in None, [first], [second]:
            result.backward(inputs=inputs)
        torch.autograd.grad(result, [first])
        assert seen == [(True, True, True), (True, False, True), *[(True, False, False)] * 2]
        assert not private.is_in_backward()

    def test_each_backward_has_a_number_of_its_own(self):
        weight, numbers = nn.Parameter(torch.ones(())), []
        for part in weight, (result := weight + 1):
            part.register_hook(lambda _: numbers.append(private.backward_number()))
        result.backward()
        result.backward()
        assert numbers[0] == numbers[1] != numbers[2] == numbers[3]

    def test_autocast_as_a_decorator(self):
        autocast = torch.autocast("cpu")
        assert private.autocast_parts(autocast(linear)) == (autocast, linear)
        assert private.autocast_parts(linear) is None


class TestOptimizers:
    def test_the_hooks_of_the_state_dict(self):
        optimizer = sgd()
        optimizer.register_state_dict_pre_hook(min)
        optimizer.register_state_dict_post_hook(max)
        optimizer.register_load_state_dict_pre_hook(any)
        optimizer.register_load_state_dict_post_hook(all)
        found = (
            *private.state_dict_hooks_of(optimizer),
            *private.load_state_dict_hooks_of(optimizer),
        )
        assert [list(hooks.values()) for hooks in found] == [[min], [max], [any], [all]]

    @pytest.mark.parametrize(
        "observe",
        [
            lambda optimizer: optimizer.register_step_pre_hook(print),
            lambda optimizer: optimizer.register_step_post_hook(print),
            lambda _: register_optimizer_step_pre_hook(print),
            lambda _: register_optimizer_step_post_hook(print),
            lambda _: torch.autograd.profiler.profile(),
        ],
    )
    def test_what_observes_a_step(self, observe):
        optimizer = sgd()
        assert not private.is_step_observed(optimizer)
        with observe(optimizer):
            assert private.is_step_observed(optimizer)

    def test_the_scaler_hands_over_its_scale(self):
        class Taking(torch.optim.SGD):
            own = private.named(private.TAKES_SCALE)(True)

            def step(self):
                return self.grad_scale

        parameter, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", 8)
        scaler.scale(parameter).backward()
        assert scaler.step(Taking([parameter])) == 8


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensor):
        return self.function(tensor)


class TestTracing:
    @pytest.mark.parametrize("strict", [False, True])
    def test_exporting_is_told_from_running(self, strict):
        model, zero = Calling(lambda tensor: tensor + int(private.is_exporting())), torch.zeros(1)
        assert torch.export.export(model, (zero,), strict=strict).module()(zero) == 1
        assert model(zero) == 0

    def test_compiling_is_no_exporting(self):
        compiled = torch.compile(
            lambda x: x + private.is_exporting(), backend="eager", fullgraph=True
        )
        assert compiled(torch.zeros(1)) == 0

    def test_a_function_runs_while_tracing_and_knows_its_trace(self):
        @private.run_while_tracing
        def note():
            traces.append(private.current_trace())
            return threading.active_count() > 0  # which Dynamo cannot trace

        def twice(tensor):
            return tensor + note() + note()

        traces = []
        compiled = torch.compile(twice, backend="eager", fullgraph=True)
        assert compiled(torch.zeros(1)) == compiled(torch.zeros(1)) == 2
        first, second = traces
        assert first is second is not None
        assert private.current_trace() is None

    def test_export_calls_only_the_outer_module(self):
        # The walk up the stack passes over the frames of the module that has keyrow's hooks.
        scope = {"__name__": "keyrow.frozen.programs", "ask": private.is_called_by_export}
        hook = eval("lambda *_: seen.append(ask())", scope | {"seen": (seen := [])})
        model = Calling(linear())
        for module in model.modules():
            module.register_forward_pre_hook(hook)
        torch.export.export(model, (torch.ones(1),), strict=False)
        model(torch.ones(1))
        assert seen == [True, False, False, False]


class TestStateDictHelpers:
    def test_their_call_and_their_first_look_are_seen(self):
        class Watching(nn.Linear):
            def named_children(self):
                if private.is_first_look_of_helper():
                    name, arguments = private.state_dict_helper_call()
                    seen.append((name, arguments["model"], arguments["options"]))
                return super().named_children()

        model, seen = nn.Sequential(Watching(1, 1)), []
        list(model[0].named_children())
        get_model_state_dict(model)
        assert seen[0] == ("get_model_state_dict", model, None)
        assert private.state_dict_helper_call() is None

    def test_their_prefixes(self):
        model = torch.compile(nn.Sequential(linear()), backend="eager")
        path = f"{private.COMPILED}.0"
        assert private.helper_prefixes(model, path, "weight") == ("0.", f"{path}.")

    def test_their_made_up_state(self):
        private.make_up_state(optimizer := sgd(momentum=0.5))
        [(parameter, state)] = optimizer.state.items()
        assert (parameter.item(), list(state)) == (1, ["momentum_buffer"])

    def test_it_is_known_whether_they_take_detours(self):
        assert private.do_helpers_take_detours() == has("torch", "2.7")

    @needs("torch", "2.7", "a detour")
    def test_they_take_a_detour(self):
        class Hiding(nn.Module):
            inner = linear()

            def state_dict(self, *, destination, prefix, keep_vars):
                destination[prefix + "weight"] = self.inner.weight

            @private.named(private.DETOURS)
            def detours(self):
                return {"weight": "inner"}

        assert list(get_model_state_dict(nn.Sequential(Hiding()))) == ["0.weight"]


def timeout_of_a_group():
    return private.timeout_of(dist.new_group(timeout=timedelta(seconds=77)), "cpu")


def weights_under_ddp():
    layer = linear()
    for parameter in layer.parameters():
        nn.init.constant_(parameter, dist.get_rank())
    private.hide_from_ddp(layer, ["bias"])
    DistributedDataParallel(layer)
    return layer.weight.item(), layer.bias.item()


def marks_of_fsdp():
    plain, second, flat, whole = (nn.Sequential(linear()) for _ in range(4))
    fully_shard(second, mesh=init_device_mesh("cpu", (2,)))
    FullyShardedDataParallel(flat, device_id=torch.device("cpu"))
    FullyShardedDataParallel(whole, device_id=torch.device("cpu"), use_orig_params=True)
    layers = (model[0] for model in (plain, second, flat, whole))
    return [(private.is_managed_by_fsdp(x), private.is_flattened_by_fsdp(x)) for x in layers]


class TestRanks:
    def test_the_timeout_of_a_group(self):
        assert ranks.run(2, timeout_of_a_group)[0] == timedelta(seconds=77)

    def test_ddp_leaves_hidden_parameters_alone(self):
        assert ranks.run(2, weights_under_ddp) == [(0, 0), (0, 1)]

    def test_the_marks_of_fsdp(self):
        marks = [(False, False), (True, False), (True, True), (True, False)]
        assert ranks.run(2, marks_of_fsdp)[0] == marks


def test_the_lock_of_llvmlite_holds_back_its_calls():
    from llvmlite import binding

    caller = threading.Thread(target=binding.get_host_cpu_name)
    with private.llvm_lock():
        caller.start()
        caller.join(0.2)
        assert caller.is_alive()
    caller.join()
