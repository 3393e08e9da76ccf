"""Books a sync's samples: takes them off the ledger, and adds them to each site's totals."""

from dataclasses import replace

from lightning_diloco.store.bucket.records import DIVERGED, EMPTY, OUTLIER, Marker, RunPosition, SyncManifest
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.ledger import DataLedger


def settle_data(head: RunPosition, markers: list[Marker]) -> tuple[DataLedger | None, list[Marker]]:
    """Return the ledger after a sync, and its markers. A site that is out of data ends the run only if all are."""
    ledger = head.manifest.ledger
    if ledger is None:
        return None, markers
    plan = head.plan
    reports = {marker.replica: marker.data for marker in markers if marker.data}
    counted = [marker.replica for marker in markers if marker.data and is_counted(marker)]
    blown_up = [marker.replica for marker in markers if marker.data and marker.exclusion in (DIVERGED, OUTLIER)]
    ledger = ledger.after_sync(reports, counted, blown_up, plan.settings["sync_every"], plan.max_epochs)
    # A run's last syncs send all fragments in a row, so what is partly sent now will be whole after them.
    at_end = ledger.without(ranges.union(*(reports[replica].partly_sent for replica in counted)))
    if at_end.is_complete(plan.max_epochs):
        return ledger, markers
    return ledger, [replace(marker, stop="") if marker.is_out_of_data else marker for marker in markers]


def is_counted(marker: Marker) -> bool:
    """Return whether all that a site has trained for a sync is in the update."""
    return not marker.exclusion or (marker.exclusion == EMPTY and not marker.samples)


def with_totals(manifest: SyncManifest) -> SyncManifest:
    """Add a sync's members to the totals that its manifest has inherited. A site with a new number extends them."""
    added = [0] * max(0, *(marker.replica + 1 - len(manifest.totals) for marker in manifest.attending))
    totals = [*manifest.totals, *added]
    credits = [*manifest.credits_by_replica, *added]
    samples = sum(member.samples for member in manifest.members)
    for member, share in zip(manifest.members, manifest.shares.values(), strict=True):
        totals[member.replica] += member.samples
        credits[member.replica] += share * samples
    return replace(manifest, totals=totals, credits=credits)
