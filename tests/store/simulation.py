"""The real protocol on a simulated store and clock. Threads take turns in virtual time, so a seed fixes a schedule."""

import heapq
import itertools
import math
import random
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.retries import RETRY_SECONDS
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import Marker, Profile, RunPlan, RunPosition, RunRecord, sha256_checksum
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.protocol.admission import Admission, first_manifest
from lightning_diloco.store.protocol.follower import Follower
from lightning_diloco.store.protocol.pacing import ClosingSync, should_send
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site, SiteOptions
from lightning_diloco.store.protocol.transfers import MergeTask
from lightning_diloco.tasks import Cancelled

STEPS_PER_SYNC = 6
NO_TENSORS = {"tensors": {}, "buffers": [], "frozen": [], "keys": {}}


class World:
    """The scheduler, the bucket, and a record of what every job has applied."""

    def __init__(self, seed, replicas, syncs, min_replicas=1, grace=8.0, syncs_per_snapshot=2, slices=3):
        self.random, self.syncs, self.slices = random.Random(seed), syncs, range(1, slices + 1)
        self.options = partial(
            SiteOptions, min_replicas=min_replicas, grace=grace, rounds_per_snapshot=syncs_per_snapshot
        )
        schedule = {"sync_every": STEPS_PER_SYNC, "fragments": 1, "overlap_steps": 0}
        self.settings = schedule | Settings.from_options(merge="mean").rule_options() | {"replicas": replicas}
        self.time, self.files, self.jobs, self.errors = 0.0, {}, [], []
        # By sync: every distinct manifest that some job applied, and when one first did.
        self.applied, self.decided_at = {}, {}
        # By sync and slice: every distinct result that some job applied.
        self.results = {}
        self.requests, self.most_files = Counter(), 0
        self._waiting, self._order, self._threads = [], itertools.count(), []
        self._over = threading.Event()

    def start(self, replica, at=0.0, **options):
        self.jobs.append(job := Job(self, replica, **options))
        self.at(at, job.main)
        return job

    def at(self, time, action):
        def run():
            turn.acquire()
            try:
                action()
            except Cancelled:
                pass
            except Exception as error:
                self.errors.append(error)
            self._pass_turn()

        turn = self._enqueue(time)
        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def run(self, until=3000.0):
        """Jobs that have not ended by `until` are killed."""
        self._until = until
        self._pass_turn()
        self._over.wait()
        for thread in self._threads:
            thread.join()
        assert not self.errors, self.errors
        return self

    def wait_until(self, time):
        if self._waiting and self._waiting[0][0] <= time:
            turn = self._enqueue(time)
            self._pass_turn()
            turn.acquire()
        self.time = max(self.time, time)
        if self.time > self._until:
            for job in self.jobs:
                job.kill()

    def wait_for(self, future, timeout=math.inf):
        """Without a timeout it also returns when nothing else is left to happen."""

        def wake(_):
            if waiting := [entry for entry in self._waiting if entry[2] is turn]:
                self._waiting.remove(waiting[0])
                heapq.heapify(self._waiting)
                heapq.heappush(self._waiting, (self.time, next(self._order), turn))

        turn = self._enqueue(self.time + timeout)
        future.add_done_callback(wake)
        self._pass_turn()
        turn.acquire()

    def _enqueue(self, time):
        (turn := threading.Lock()).acquire()
        heapq.heappush(self._waiting, (time, next(self._order), turn))
        return turn

    def _pass_turn(self):
        if not self._waiting:
            self._over.set()
            return
        time, _, turn = heapq.heappop(self._waiting)
        self.time = max(self.time, time) if time < math.inf else self.time
        turn.release()


def spool_of(slices):
    spool = Spool()
    for number, data in slices.items():
        spool.put(number, data)
    return spool


@dataclass
class Chain:
    """Stands in for the tensors: a digest of every merged slice so far."""

    job: "Job"
    digest: str

    def digests(self, head):
        return [self.digest]

    def merge_tasks(self, head):
        def merge(number, uploads):
            sound = [bytes(data) for data in uploads if data is not None]
            assert all(data.endswith(f"{head.manifest.index} {number} whole".encode()) for data in sound)
            if self.job.chance("die merging"):
                self.job.kill()
            elif self.job.chance("stall merging"):
                self.job.freeze(self.job.world.random.uniform(1, 60))
            # Each merger rounds in its own way.
            return sha256_checksum(b"".join([str(self.job.replica).encode(), *sound])).encode()

        members, numbers = head.manifest.members, self.job.world.slices
        return [MergeTask(n, [(member, n) for member in members], partial(merge, n)) for n in numbers if members]

    def check(self, head, manifest, strict):
        assert {member.base for member in manifest.members} <= {manifest.base}

    def apply(self, head, manifest, merged):
        world, slices = self.job.world, {number: bytes(merged.take(number)) for number in sorted(merged.sizes)}
        if manifest not in world.applied.setdefault(manifest.index, []):
            world.applied[manifest.index].append(manifest)
        world.decided_at.setdefault(manifest.index, world.time)
        if manifest.members:
            assert list(slices) == list(world.slices)
            for number, data in slices.items():
                world.results.setdefault((manifest.index, number), set()).add(data)
            slip = str(world.random.random()) if self.job.chance("miscalculate") else ""
            self.digest = sha256_checksum(b"".join([(self.digest + slip).encode(), *slices.values()]))

    def change_plan(self, before, after):
        pass

    def load(self, snapshot, slices):
        self.digest = bytes(slices.take(0)).decode()

    def dump(self, head):
        return [], spool_of({0: self.digest.encode()})


class OneRank(SingleRank):
    def wait(self, future, meanwhile=None):
        while meanwhile and not future.done():
            self.clock.world.wait_for(future, timeout=2)
            self.clock.sleep(0)
            meanwhile()
        return self.clock.wait(future)

    def on_each(self, action):
        return action()

    on_first = on_each


class Retrying:
    """Repeats a job's failed requests in virtual time, as a real folder does under a policy with `on_failure`."""

    def __init__(self, job, policy):
        self._job, self._policy = job, policy

    def __getattr__(self, name):
        def request(*arguments):
            for pause in itertools.chain(RETRY_SECONDS, itertools.repeat(RETRY_SECONDS[-1])):
                try:
                    return getattr(self._job, name)(*arguments)
                except FileNotFoundError:
                    raise
                except OSError as error:
                    self._policy.on_failure(str(error))
                    self._job.sleep(pause)

        return request


@dataclass(eq=False)
class Job(Clock):
    """One start of a replica. It is also that job's clock, and its connection to the store."""

    world: World
    replica: int
    pace: float = 1.0
    latency: float = 0.05
    snapshot_download: float = 0.0
    # The chance of each fault, at each opportunity.
    risks: dict = field(default_factory=dict)
    frozen_until: float = 0.0
    cut_until: float = 0.0
    is_dead: bool = False
    is_stopped: bool = False
    digest: str | None = None
    refusal: str | None = None
    downloads: int = 0
    # Those that differ from the world's.
    settings: dict = field(default_factory=dict)

    def main(self):
        world, token = self.world, str(self.world.jobs.index(self))
        self.skew = world.random.uniform(-1e6, 1e6)
        site, state = Site(RunFiles(self, self), world.options(replica=self.replica), token), Chain(self, token)
        follower, plan = None, RunPlan(world.settings | self.settings, {}, 8)
        syncs = plan.settings.get("max_steps", world.syncs * STEPS_PER_SYNC) // STEPS_PER_SYNC
        try:
            admission = Admission(site, plan, 0, lambda run: None)
            run = admission.find_run()
            follower = Follower(site, OneRank(self), state, site.lease.incarnation)
            if run is None:
                origin = follower.snapshots.upload(RunPosition(first_manifest(self.replica, plan, 0, "0"), plan))
                run = admission.begin(RunRecord(NO_TENSORS, origin, {}, Profile()))
            follower.join(run, admission.agree_on_plan(run))
            follower.set_callbacks(answer := partial(self._answer, site, follower), lambda: None)
            while (sync := follower.head.manifest.next_sync) < syncs and not follower.head.manifest.final:
                steps, index = self._train(site, answer), follower.head.next_index
                marker = Marker(
                    self.replica, 0, (sync + 1) * STEPS_PER_SYNC, state.digest, samples=steps, pace=self.pace
                )
                uploads = spool_of({n: f"{token} {index} {n} whole".encode() for n in world.slices})
                follower.start_sync(sync, marker, uploads, len(world.slices), is_late=steps < STEPS_PER_SYNC)
                follower.complete(sync)
            follower.end(syncs * STEPS_PER_SYNC, "it is done")
            self.digest = state.digest
        except (ValueError, RuntimeError, OSError) as error:
            self.refusal = str(error)
        finally:
            self.is_stopped = True
            if follower:
                follower.leave()

    def _answer(self, site, follower):
        if site.lease.requests and site.lease.requests.popleft():
            follower.snapshots.start(follower.run, follower.head)

    def _train(self, site, answer):
        head, closing = site.head, None
        sync = head.manifest.next_sync
        for steps in range(1, STEPS_PER_SYNC):
            self.sleep(self.pace * self.world.random.uniform(0.9, 1.1))
            site.lease.check()
            site.announce()
            answer()
            if seen := site.peek(head.next_index):
                closing = ClosingSync(sync, seen, closing.since if closing else self.now(), site.is_attending)
                if should_send(closing, self.now(), sync * STEPS_PER_SYNC + steps, self.pace, site.options.grace):
                    return steps
        self.sleep(self.pace)
        return STEPS_PER_SYNC

    def chance(self, fault):
        return fault in self.risks and self.world.random.random() < self.risks[fault]

    def kill(self):
        self.is_dead = True

    def stop(self):
        self.is_stopped = True

    def freeze(self, seconds):
        self.frozen_until = self.world.time + seconds

    def cut_off(self, seconds):
        self.cut_until = self.world.time + seconds

    def now(self):
        return self.world.time + self.skew

    def sleep(self, seconds):
        if seconds:
            self._pass(seconds)
        if self.is_dead or self.is_stopped:
            raise Cancelled

    def spawn(self, action):
        self.world.at(self.world.time, action)

    def submit(self, action):
        def run():
            try:
                future.set_result(action())
            except (Exception, Cancelled) as error:
                future.set_exception(error)

        future = Future()
        self.spawn(run)
        return future

    def wait(self, future):
        if not future.done():
            self.world.wait_for(future)
        self.sleep(0)
        if not future.done():
            raise Cancelled
        return future.result()

    def map(self, function, items, at_once=None):
        return map(function, items)

    def url(self, name=""):
        return f"sim://run/{name}"

    def with_policy(self, policy):
        return Retrying(self, policy)

    def read_small(self, name):
        if name.endswith("slice") and name.startswith("snapshots"):
            self.downloads += name.split("-")[1] != str(self.replica)  # not reading its own upload back
            self._pass(self.snapshot_download)
        data = self._request(lambda files: files.get(name))
        if data is None:
            raise FileNotFoundError(name)
        return data

    read_record = read_small

    def write(self, name, *chunks):
        data, can_break = b"".join(chunks), name.startswith(("syncs", "snapshots"))
        self._request(lambda files: files.update({name: data[:-2] if can_break and self.chance("truncate") else data}))

    def create(self, name, *chunks):
        data = b"".join(chunks)
        return self._request(lambda files: files.setdefault(name, data) == data)

    def entries(self, name=""):
        def listing(files):
            paths = (key[len(prefix) :].partition("/") for key in files if key.startswith(prefix))
            return {
                child: {"type": "directory" if slash else "file", "size": len(files.get(prefix + child, b""))}
                for child, slash, _ in paths
            }

        prefix = f"{name}/" if name else ""
        return self._request(listing)

    def remove(self, name, recursive=False):
        self._request(lambda files: files.pop(name, None))

    def _request(self, effect):
        world = self.world
        if self.chance("freeze"):
            self.freeze(world.random.uniform(1, 60))
        self._pass(self.latency * world.random.expovariate(1))
        world.requests[self.replica] += 1
        if world.time < self.cut_until or self.chance("error"):
            raise OSError("the request was lost")
        result = effect(world.files)
        world.most_files = max(world.most_files, len(world.files))
        if self.chance("error"):
            raise OSError("the reply was lost")
        return result

    def _pass(self, seconds):
        self.world.wait_until(self.world.time + seconds)
        while self.world.time < self.frozen_until < math.inf:
            self.world.wait_until(self.frozen_until)
        if self.is_dead:
            raise Cancelled
