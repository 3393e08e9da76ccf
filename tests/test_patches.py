"""Each patch rests on how a library's own code works. These tests fail when that code changes."""

import copy
import inspect
import pickle
import re
from multiprocessing import popen_fork, process, util

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.wrappers import _FabricModule
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint, Timer, WeightAveraging
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop, utilities
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.tuner import lr_finder
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core import rank_zero
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, dataloader

from lightning_diloco.patches import Patch, do_nothing, has_own_attribute, overriding
from tests.training import OneWeight

LOOKS_UP_HOOKS = [
    (call._call_callback_hooks, "getattr hook_name"),
    (call._call_lightning_module_hook, "getattr hook_name"),
]
# For each patch: the library's functions, and the names that each must use in this order.
RESTS_ON = {
    Patch.TRAINER_SAVE: [
        (ModelCheckpoint._save_checkpoint, "trainer.save_checkpoint"),
        (L.Trainer.save_checkpoint, "dump_checkpoint strategy.save_checkpoint"),
    ],
    Patch.INFERENCE_MODE: [(utilities._no_grad_context, "self.inference_mode torch.inference_mode")],
    Patch.MODULE_TO_CPU: [(Strategy.teardown, "lightning_module.cpu")],
    Patch.MODULE_NO_SYNC: [(DistributedDataParallel.no_sync, "require_backward_grad_sync")],
    Patch.MODULE_FORWARD: [
        (DistributedDataParallel._pre_forward, "_rebuild_buckets"),
        (DistributedDataParallel._run_ddp_forward, "self.module"),
    ],
    Patch.EPOCH_START_PROGRESS: [
        *LOOKS_UP_HOOKS,
        (_FitLoop.on_advance_start, "_call_callback_hooks _call_lightning_module_hook"),
    ],
    Patch.BATCH_END_PROGRESS: [
        *LOOKS_UP_HOOKS,
        (
            _TrainingEpochLoop.advance,
            "_call_callback_hooks on_train_batch_end _call_lightning_module_hook on_train_batch_end",
        ),
    ],
    Patch.VALIDATION_END_PROGRESS: [
        *LOOKS_UP_HOOKS,
        (_EvaluationLoop._on_evaluation_end, "on_validation_end _call_callback_hooks _call_lightning_module_hook"),
    ],
    Patch.EPOCH_END_PROGRESS: [
        (call._call_callback_hooks, "EarlyStopping Checkpoint getattr"),
        (_FitLoop.on_advance_end, "monitoring_callbacks=False _call_lightning_module_hook monitoring_callbacks=True"),
    ],
    Patch.TIMER_BATCH_END: [
        (Timer.on_train_batch_end, "_check_time_remaining"),
        (Timer._check_time_remaining, "broadcast"),
    ],
    Patch.AVERAGING_BATCH_END: [(WeightAveraging.on_train_batch_end, "should_update _average_model.update_parameters")],
    Patch.AVERAGING_SWAP: [
        (WeightAveraging.on_validation_epoch_start, "_swap_models"),
        (WeightAveraging.on_validation_epoch_end, "_swap_models"),
    ],
    Patch.CHECKPOINT_BATCH_END: [
        (ModelCheckpoint.on_train_batch_end, "_train_time_interval broadcast _save_topk_checkpoint")
    ],
    Patch.CHECKPOINT_SAVE: [(ModelCheckpoint._save_last_checkpoint, "self._save_checkpoint")],
    Patch.CHECKPOINT_RANKING: [
        (ModelCheckpoint.on_validation_end, "self._save_topk_checkpoint"),
        (ModelCheckpoint.on_train_epoch_end, "self._save_topk_checkpoint"),
    ],
    Patch.EARLY_STOPPING_CHECK: [
        (EarlyStopping.on_validation_end, "self._run_early_stopping_check"),
        (EarlyStopping.on_train_epoch_end, "self._run_early_stopping_check"),
    ],
    Patch.RATE_SEARCH: [
        (LearningRateFinder.on_fit_start, "self.lr_find"),
        (lr_finder._lr_find, "save_checkpoint _try_loop_run restore remove_checkpoint"),
    ],
    Patch.VALIDATION_CLOCK: [(_TrainingEpochLoop._should_check_val_fx, "_val_check_time_interval _last_val_time")],
    Patch.FABRIC_FORWARD: [(_FabricModule.forward, "precision.forward_context _forward_module")],
    Patch.PLATEAU_STEP: [(L.LightningModule.lr_scheduler_step, "scheduler.step metric")],
    Patch.PLATEAU_STATE: [(ReduceLROnPlateau.state_dict, "self.__dict__.items")],
    Patch.COMBINED_LOADERS: [
        (CombinedLoader.flattened.fget, "_flattened"),
        (CombinedLoader.__iter__, "self.flattened"),
    ],
    Patch.LOADER_GENERATOR: [(dataloader._BaseDataLoaderIter.__init__, "_base_seed loader.generator")],
    Patch.LOADER_SAMPLER: [(DataLoader._index_sampler.fget, "self.sampler")],
    Patch.LOADER_BATCH_SAMPLER: [(DataLoader._index_sampler.fget, "self.batch_sampler")],
    Patch.SAMPLER_RESET: [(DistributedSamplerWrapper.__iter__, "dataset.reset")],
    Patch.WORKER_TERMINATE: [
        (process.BaseProcess.terminate, "_popen.terminate"),
        (util._exit_function, "_popen.terminate"),
        (popen_fork.Popen.terminate, "_send_signal"),
    ],
    Patch.ZERO1_STEP: [
        (LightningOptimizer.step, "optimizer_step self._optimizer"),
        (Precision.optimizer_step, "optimizer.step"),
    ],
    Patch.FABRIC_INPUT: [(_FabricModule.forward, "precision.convert_input _forward_module")],
    Patch.DTENSOR_RNG_TRACKER: [(OpDispatcher, "_rng_tracker OffsetBasedRNGTracker")],
    Patch.MESSAGE_LOGGER: [(rank_zero._info, "log.info")],
}


def assert_uses(function, names):
    code = re.sub(r'""".*?"""|#[^\n]*', "", inspect.getsource(function).partition("\n")[2], flags=re.S)
    assert re.search(".*".join(rf"\b{re.escape(name)}\b" for name in names.split()), code, re.S), code


@pytest.mark.parametrize("patch", Patch, ids=lambda patch: patch.name)
def test_the_library_still_works_as_the_patch_expects(patch):
    for function, names in RESTS_ON[patch]:
        assert_uses(function, names)


class Scales(OneWeight):
    def on_train_batch_end(self, *_):
        self.weight.data *= 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_patched_object_has_its_own_plain_method(duplicate):
    module = Scales()
    with Patch.BATCH_END_PROGRESS.wrap(module, do_nothing):
        assert not has_own_attribute(module, "on_train_batch_end")
        other = duplicate(module)
        module.on_train_batch_end()
        other.on_train_batch_end()
    assert (module.weight.item(), other.weight.item()) == (1, 2)
    assert "on_train_batch_end" not in vars(module)


class Skips:
    def advance(self):
        self.max_epochs = 7


def test_an_overridden_loop_shares_its_state_and_is_copied_as_a_stock_one():
    trainer = L.Trainer(barebones=True)
    stock = trainer.fit_loop
    with overriding(trainer, "fit_loop", Skips):
        trainer.fit_loop.advance()
        assert isinstance(trainer.fit_loop, _FitLoop)
        assert type(pickle.loads(pickle.dumps(trainer)).fit_loop) is _FitLoop
    assert trainer.fit_loop is stock and trainer.max_epochs == 7


def test_a_patch_never_changes_a_class():
    with pytest.raises(TypeError), Patch.PLATEAU_STEP.replace(torch.optim.lr_scheduler.ReduceLROnPlateau, do_nothing):
        pass
