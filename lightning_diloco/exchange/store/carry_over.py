"""Makes a run of version 1 the origin of one of version 2, at the same URL."""

import logging
from dataclasses import replace

import torch

from lightning_diloco.comm.tensors import local_reals
from lightning_diloco.exchange.store import payloads, records
from lightning_diloco.exchange.store.digests import digests_of
from lightning_diloco.exchange.store.lease import alive, heartbeat_name, incarnations
from lightning_diloco.exchange.store.records import FrozenSet, Profile, RunRecord
from lightning_diloco.exchange.store.run_files import RunFiles
from lightning_diloco.exchange.store.run_state import RunState, WholeTensors
from lightning_diloco.exchange.store.site import Site
from lightning_diloco.exchange.store.snapshots import SnapshotWriter
from lightning_diloco.exchange.store.team import Team
from lightning_diloco.exchange.store.version1 import FENCE, OldRun
from lightning_diloco.outer.buffers import NamedTensors
from lightning_diloco.outer.torch_optimizer import TorchOuterOptimizer

log = logging.getLogger("lightning_diloco")


def carry_over(
    site: Site, old: OldRun, old_files: RunFiles, optimizer: TorchOuterOptimizer | None, profile: Profile
) -> None:
    """For a job's first rank, which holds the whole state meanwhile, as it did then. Several jobs may do it at once."""
    index, files, team = _fence(old, old_files), site.files, Team(site.files.clock)
    state, frozen = old.state(optimizer), old.frozen()
    head = old.head(old.manifests([])[0][-1], state.weights)
    head = head.after_lost(index - 1) if head.next_index < index else head
    if state.trouble:
        log.warning(f"DiLoCo: {state.trouble}. The run falls back to its state at step {state.manifest['step']}.")

    whole = WholeTensors(old.model, state.weights)
    for piece in whole.hold(state.weights.keys()):
        piece.bucket.state.update(state.optimizer.get(piece.extent.name, {}))
    converted = RunState(old.model, team, whole.hold, optimizer, torch.device("cpu"))
    converted.start_from(state.buffers, {})
    files.carried_over()
    # No job has this incarnation, and no other that carries the run over is likely to.
    incarnation = 10**9 + int(site.token, 16) % 10**9
    origin = SnapshotWriter(site, team, converted, incarnation).upload(head)
    digests = digests_of(((name, local_reals(value)) for name, value in frozen.items()), team)
    _store_frozen(files, old, frozen, FrozenSet(0, 0, 0, old.model.mask(frozen), 0))
    run = RunRecord(dict(old.model.description), origin, digests, profile, is_carried_over=True)
    if not files.create(records.RUN, run.dump()):
        files.remove_folder(origin.folder)
    old_files.write(records.RUN, files.read(records.RUN) or run.dump())
    log.warning(f"DiLoCo: the run at {files.store.url()} is carried over to format version {records.VERSION}.")


def _fence(old: OldRun, files: RunFiles) -> int:
    """Close the old run for good, also to a site that is only silent. Returns the index at which it stops."""
    replicas = range(old.plan.settings["replicas"])
    files.activity.will_wait("the run's earlier sites to prove dead", 20)
    if living := alive(files, old.heartbeats(files, replicas), old.heartbeats):
        raise ValueError(
            f"Replicas {sorted(living)} of {files.store.url()} are alive, and run an older lightning-diloco. "
            "Stop all sites, upgrade them, and start them again."
        )
    while not files.create(records.manifest_name(index := old.manifests([])[1]), FENCE):
        pass
    for replica in replicas:
        files.write(heartbeat_name(replica, max(incarnations(files, replica), default=0) + 1), FENCE)
    return index


def _store_frozen(files: RunFiles, old: OldRun, frozen: NamedTensors, record: FrozenSet) -> None:
    slices = old.model.frozen_slices(record.parameters)
    for each in slices:
        parts = [local_reals(frozen[span.name]).reshape(-1)[span.start : span.stop] for span in each.spans]
        files.write_slice(records.slice_name(record.folder, each.number), payloads.pack_values(torch.cat(parts)))
    files.write(f"{record.folder}.json", replace(record, slices=len(slices)).dump())
