"""What only goes wrong on a GPU, forced on the CPU."""

import os
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist

from lightning_diloco import DiLoCoStrategy, Pipeline, ZeRO1
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.world import cuda_backend_in
from lightning_diloco.replica.pipeline.schedule import ActivationSpec, StageSchedule
from tests.replica.forcing import root_device_is
from tests.replica.models import FAST, Tiny, check, fit, run_each, trainer_for
from tests.training import OneWeight, make_trainer, reference

DATA = {"ranks_per_replica": 2}


@pytest.mark.parametrize(
    ("given", "backend"),
    [(None, "nccl"), ("NCCL", "nccl"), ("gloo", "gloo"), ("cpu:gloo,cuda:nccl", "nccl"), ("cuda:gloo", "gloo")],
)
def test_the_backend_inside_a_replica(given, backend):
    assert cuda_backend_in(given) == backend


def test_a_list_of_backends_must_have_one_for_cuda():
    with pytest.raises(ValueError, match="'cpu:gloo'` names no backend for CUDA"):
        cuda_backend_in("cpu:gloo")


def start_world():
    """As under `outer_backend="nccl"`, the backend is not plain "gloo". As under Fabric, it has a `device_id`."""
    dist.init_process_group("cpu:gloo,cuda:gloo")
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)


def validate_then_fit():
    model = Tiny(fsdp="root")
    trainer_for(DATA, limit_val_batches=1).validate(model, verbose=False)
    return fit(model, DATA)


class Movable:
    """Optimizer state that knows where it was last moved."""

    device = None

    def to(self, device):
        self.device = device
        return self


class KeepsOptimizer(OneWeight):
    def __init__(self):
        super().__init__()
        self.optimizer = super().configure_optimizers()
        self.optimizer.state[self.weight]["extra"] = Movable()

    def configure_optimizers(self):
        return self.optimizer

    def on_train_start(self):
        self.state_device = self.optimizer.state[self.weight]["extra"].device


def state_device():
    trainer_for({}, max_steps=1).fit(model := KeepsOptimizer())
    return model.state_device


def fit_twice(strategy):
    model = Tiny()
    optimizers = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizers
    fit(model, DATA | strategy, max_steps=2)
    return fit(model, DATA | strategy, max_steps=2)


class BuildsOnMeta(DiLoCoStrategy):
    """The meta device stands in for the GPU while the model is built."""

    @contextmanager
    def tensor_init_context(self, empty_init=None):
        with root_device_is("meta"), super().tensor_init_context(empty_init):
            yield


class NotesDevice(Tiny):
    def configure_model(self):
        self.default_device = torch.empty(1).device.type


def default_devices(options):
    os.environ["WORLD_SIZE"] = "2"
    trainer = make_trainer(BuildsOnMeta(**options), limit_val_batches=1)
    with trainer.init_module():
        in_init_module = torch.empty(1).device.type
    trainer.validate(model := NotesDevice(), verbose=False)
    return in_init_module, model.default_device


def pipeline_on_meta():
    """A stage gets its inputs on its own device, whose memory Gloo can't reach."""
    context, seen = Context(cuda_backend="gloo"), []

    def forward(received):
        seen.append(received[0].device.type)
        return (torch.ones(1, dtype=torch.float64) if context.rank else torch.ones(3),)

    boundary = ActivationSpec.of([torch.ones(3)])
    StageSchedule(context, torch.device("meta"), "gpipe", 2, [boundary], backward=False).run(forward)
    return seen


LAYOUTS = {"one rank": {}, "data": DATA, "pipeline": {"pipeline": Pipeline(stages=2)}}


@cache
def results():
    scenarios = {
        "world": start_world,
        "fsdp": validate_then_fit,
        "state": state_device,
        "twice": partial(fit_twice, {}),
        "twice with zero1": partial(fit_twice, {"zero1": ZeRO1()}),
        "wire": pipeline_on_meta,
    }
    return run_each(2, scenarios | {name: partial(default_devices, options) for name, options in LAYOUTS.items()})


@pytest.mark.sharding
class TestInOneLaunch:
    def test_fsdp_trains_after_validation_whatever_the_worlds_backend(self):
        check(results()["fsdp"], reference(Tiny(), 7, replicas=1, data_ranks=2, **FAST))

    def test_an_optimizers_state_moves_to_the_device(self):
        assert results()["state"] == [torch.device("cpu")] * 2

    def test_zero1_takes_an_optimizer_over_from_an_earlier_fit(self):
        check(results()["twice with zero1"], {name: part for name, (*_, part) in results()["twice"][0].items()})

    def test_only_a_model_that_will_be_split_is_built_on_the_host(self):
        found = {name: results()[name][0] for name in LAYOUTS}
        assert found == {"one rank": ("meta", "meta"), "data": ("meta", "meta"), "pipeline": ("cpu", "cpu")}

    def test_a_pipeline_over_gloo_goes_through_host_memory(self):
        assert results()["wire"] == [["meta", "meta"]] * 2
