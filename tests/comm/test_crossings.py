"""Small messages cross the slow link only between the replicas' leaders, and no more often with more ranks."""

import os
from collections import Counter

import lightning as L
import torch
import torch.distributed as dist

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.checkpoint import storage_waits, upload
from lightning_diloco.comm import Context
from lightning_diloco.comm.mailbox import Mailbox
from tests.ranks import join_process_group, own_rank, run
from tests.training import Regressor, make_trainer

EPOCH_STEPS, SAVE_STEP = 7, 4


class Crossings(L.Callback):
    """Counts this rank's messages and collectives that reach another replica, by the step that they follow."""

    def __init__(self, size):
        self.size, self.step, self.counts = size, "start", Counter()
        send = Mailbox.send

        def counted_send(mailbox, peers, message):
            self.note(mailbox._group)
            send(mailbox, peers, message)

        Mailbox.send = counted_send
        for name in ("all_reduce", "all_gather", "all_to_all_single", "broadcast", "barrier"):
            setattr(dist, name, self.counting(getattr(dist, name)))

    def counting(self, collective):
        def counted(*args, group=None, **kwargs):
            self.note(next((each for each in (*args, group) if isinstance(each, dist.ProcessGroup)), dist.group.WORLD))
            return collective(*args, **kwargs, **({"group": group} if group else {}))

        return counted

    def note(self, group):
        self.counts[self.step] += len({rank // self.size for rank in dist.get_process_group_ranks(group)}) > 1

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step + 1

    def on_before_optimizer_step(self, trainer, *_):
        if self.step == SAVE_STEP * 2:  # so that the next save finds the upload done, however slow the machine is
            trainer.strategy.saver._in_flight[0].task.join()


def count_crossings(folder, size, steps):
    storage_waits.POLL_SECONDS = upload.POLL_SECONDS = 60  # or a slow disk would add a message for every poll
    crossings = Crossings(size)
    callbacks = [crossings, DiLoCoCheckpoint(folder, every_n_rounds=2)]
    trainer = make_trainer({"sync_every": 2, "merge": "mean"}, num_nodes=2, max_steps=steps, callbacks=callbacks)
    trainer.fit(Regressor(size=2 * size * 4 * EPOCH_STEPS), ckpt_path="last")
    return crossings.counts


def test_crossings_are_few_and_do_not_grow_with_the_ranks(tmp_path):
    for size in (1, 3):
        leader, *members = run(count_crossings, 2 * size, tmp_path / str(size), size, 9, nodes=2)[:size]
        resumed = run(count_crossings, 2 * size, tmp_path / str(size), size, 11, nodes=2)[0]
        # Each takes half a round trip.
        assert leader["start"] <= 39 and resumed["start"] <= 50, (leader, resumed)
        assert [leader[step] for step in (2, 3, 5, 6)] == [1, 0, 0, 1]
        assert leader[EPOCH_STEPS] <= 9 and leader[2 * SAVE_STEP] <= 12, leader
        # A member compares its weights with its counterparts' at the start, and that is all.
        assert all(+member == Counter(start=member["start"]) and member["start"] <= 4 for member in members), members


def gather_messages_of_many_lengths():
    join_process_group()
    context = Context()
    sizes = (0, 2**15 - 40, 2**15, 10**6, 5)
    return [[len(each) for each in context.gather_objects(os.urandom(size * own_rank()))] for size in sizes], sizes


def test_objects_of_any_length_arrive_in_order():
    for lengths, sizes in run(gather_messages_of_many_lengths, 3):
        assert lengths == [[0, size, 2 * size] for size in sizes]


class Reduces(Regressor):
    def on_validation_end(self):
        strategy, rank = self.trainer.strategy, float(self.global_rank)
        self.found = [
            strategy.reduce(torch.tensor(rank)).item(),
            strategy.reduce(torch.full((1000,), rank), reduce_op="max")[-1].item(),
            strategy.reduce(torch.tensor(rank + 1), reduce_op=dist.ReduceOp.PRODUCT).item(),
            self.all_gather(torch.tensor(rank)).tolist(),
        ]


def reduce_in_validation():
    make_trainer(num_nodes=2, max_steps=1, val_check_interval=1).fit(model := Reduces())
    return model.found


def test_reductions_over_two_levels_cover_every_rank_in_order():
    assert run(reduce_in_validation, 4, nodes=2) == [[1.5, 3, 24, [0, 1, 2, 3]]] * 4
