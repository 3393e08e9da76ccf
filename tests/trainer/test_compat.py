"""Fails when Lightning changes a private part that `trainer/compat` relies on.

mypy notices an overridden method that is gone, but not if Lightning no longer calls it there.
"""

from functools import reduce

import lightning as L
import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper, _DatasetSamplerWrapper
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer, WeightAveraging
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities import CombinedLoader

from tests.test_patches import assert_uses

# A function of Lightning's, and what it must use, in this order.
USES = [
    (_AcceleratorConnector._lazy_init_strategy, "_layer_sync _configure_launcher"),
    (call._call_and_handle_interrupt, "launcher.launch"),
    (DDPStrategy._setup_model, "_ddp_kwargs"),
    (DDPStrategy._register_ddp_hooks, "_ddp_comm_state _ddp_comm_hook"),
    (L.LightningModule.device_mesh.fget, "_device_mesh"),
    (L.Trainer._fit_impl, "_select_ckpt_path _run"),
    (L.Trainer._run, "setup_environment _restore_modules_and_callbacks strategy.setup register_signal_handlers"),
    (L.Trainer._run_stage, "fit_loop.run"),
    (_CheckpointConnector._select_ckpt_path, "_parse_ckpt_path"),
    (_CheckpointConnector._restore_modules_and_callbacks, "resume_start restore_model"),
    (_FitLoop.run, "setup_data on_run_start on_advance_start advance on_advance_end on_iteration_done"),
    (_FitLoop.setup_data, "_combined_loader self._data_fetcher _select_data_fetcher _val_check_time_interval"),
    (_FitLoop.done.fget, "_can_stop_early"),
    (_FitLoop.on_advance_start, "restarted_mid_epoch on_train_epoch_start"),
    (_FitLoop.on_advance_end, "increment_processed on_train_epoch_end update_lr_schedulers increment_completed"),
    (_FitLoop.on_save_checkpoint, "combined_loader"),
    (_TrainingEpochLoop.run, "reset on_run_start advance on_advance_end"),
    (_TrainingEpochLoop.on_run_start, "is_resuming iter"),
    (
        _TrainingEpochLoop.advance,
        "_broadcast_sigterm_tensor increment_processed on_train_batch_end increment_completed",
    ),
    (_TrainingEpochLoop.on_advance_end, "_skip_next_val val_loop.run _batches_that_stepped"),
    (_TrainingEpochLoop.global_step.fget, "optim_progress optim_step_progress"),
    (_DataFetcher.__iter__, "combined_loader reset"),
    (_PrefetchDataFetcher.__next__, "batches done"),
    (CombinedLoader.flattened.fget, "_flattened"),
    (DistributedSamplerWrapper.__iter__, "dataset.reset"),
    (_DatasetSamplerWrapper.reset, "_sampler"),
    (ModelCheckpoint._should_skip_saving_checkpoint, "_last_global_step_saved"),
    (ModelCheckpoint.on_train_batch_end, "_train_time_interval _monitor_candidates _save_topk_checkpoint"),
    (ModelCheckpoint._save_checkpoint, "_last_global_step_saved _last_checkpoint_saved after_save_checkpoint"),
    (ModelCheckpoint._save_last_checkpoint, "_save_checkpoint _remove_checkpoint"),
    (ModelCheckpoint._save_none_monitor_checkpoint, "_save_checkpoint _remove_checkpoint"),
    (ModelCheckpoint._update_best_and_save, "_save_checkpoint _remove_checkpoint"),
    (ModelCheckpoint.on_validation_end, "_save_topk_checkpoint"),
    (ModelCheckpoint.on_train_epoch_end, "_save_topk_checkpoint"),
    (EarlyStopping.on_validation_end, "_run_early_stopping_check"),
    (EarlyStopping.on_train_epoch_end, "_run_early_stopping_check"),
    (Precision.clip_gradients, "clip_grad_by_value clip_grad_by_norm"),
    (Strategy.backward, "precision_plugin.backward precision_plugin.post_backward"),
    (_FitLoop.advance, "_data_fetcher"),
    (_TrainingEpochLoop.on_advance_end, "_should_check_val_fx _should_accumulate"),
    (Timer.on_train_batch_end, "_interval _duration"),
    (WeightAveraging.on_train_batch_end, "_latest_update_step should_update _average_model.update_parameters"),
]


@pytest.mark.parametrize(("function", "names"), USES, ids=[function.__qualname__ for function, _ in USES])
def test_lightning_still_uses(function, names):
    assert_uses(function, names)


@pytest.mark.parametrize("path", ["_logger_connector._callback_metrics", "_logger_connector.metrics"])
def test_the_trainer_still_has(path):
    trainer = L.Trainer(barebones=True)
    trainer.state.fn, trainer.training = "fit", True
    assert isinstance(reduce(getattr, path.split("."), trainer), dict)
