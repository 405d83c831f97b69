"""Random commands and faults against the real controller, on simulated nodes and in virtual time.

A failure names its seed. SEEDS=123 repeats that one, and SEEDS=0-2000 runs more than usual.
The order of sets differs between runs, so a seed may have to be repeated many times.
"""

import asyncio
import collections
import logging
import math
import os
import random
import time
import traceback
from unittest import mock

import msgspec
import pytest

from snapserve.api import commands
from snapserve.api.commands import Policy
from snapserve.controller import removals, routes, starts
from snapserve.controller.desired import Deployment
from snapserve.controller.reconciler import Reconciler
from snapserve.controller.saver import Saver
from snapserve.controller.state import ControllerState
from snapserve.engine.messages import CHECKPOINTED
from snapserve.engine.spec import RevisionSpec
from snapserve.errors import SnapserveError
from tests.controller import virtual_time
from tests.controller.simulated_node import BAD_MODEL, CAPACITY, SERVING, STANDBY
from tests.controller.simulation import HEAD, World

NAMES = ("a", "b")
STEPS = 14
TIMEOUT = 15
IDLE_TIMEOUT = 4
CONVERGENCE_SECONDS = 300
QUIET_SECONDS = 6
MOST_RECONCILIATIONS_A_SECOND = 60
ANY = object()
SEED_WITH_A_LATE_MIGRATE = 5799


def seeds():
    if "SEEDS" not in os.environ:
        return [*range(30), SEED_WITH_A_LATE_MIGRATE]
    first, _, last = os.environ["SEEDS"].partition("-")
    return range(int(first), int(last or first) + 1)


def summary(deployment):
    """What the commands of these tests set."""
    if deployment is None:
        return {"exists": False}
    found = {"exists": True, "model": deployment.spec.image, "standby": deployment.policy.standby}
    found["key"] = next(key for key in "xy" if deployment.api_keys.are([key]))
    found["count"] = deployment.requested_replicas if deployment.policy.follows_load else deployment.replicas
    return found


class Operator:
    """Sends commands without waiting for the last, and knows what the desired state may be after them."""

    def __init__(self, world):
        self.world = world
        self.random = world.random
        self.max_replicas = {name: self.random.choice([None, None, 1, 2, 3]) for name in NAMES}
        self.possible = {name: collections.defaultdict(set, exists={False}) for name in NAMES}
        """For each field of `summary`: what was last acknowledged, and what later commands have asked for."""
        self.migrations = collections.Counter()
        """Since a count was last acknowledged. Each has one more replica for a moment."""
        self.running = {}
        self.overlapped = set()
        world.ceiling = self.ceiling

    @property
    def deployments(self):
        return self.world.controller.state.desired.deployments

    def ceiling(self, name):
        counts = self.possible[name]["count"] - {ANY}
        return max([self.max_replicas[name] or math.inf, *counts]) + self.migrations[name]

    def send(self, name, command, **asked):
        self.world.note(f"{type(command).__name__} {name} {asked}")
        for field, value in asked.items():
            self.possible[name][field].add(value)
        if asked.get("count", ANY) is not ANY:
            # One that fails keeps the replicas that it has added.
            counts = self.possible[name]["count"]
            counts.update(range(min(counts - {ANY}), asked["count"]))
        task = self.world.send(command)
        others = [other for other, its_name in self.running.items() if its_name == name]
        if others:
            self.overlapped.update([task, *others])
        self.running[task] = name
        task.add_done_callback(lambda _: self._on_end(task, command, asked))

    def _on_end(self, task, command, asked):
        name = self.running.pop(task)
        error = "cancelled" if task.cancelled() else task.exception()
        self.world.note(f"{type(command).__name__} {name}: {error or 'done'}")
        if isinstance(error, Exception) and not isinstance(error, SnapserveError):
            logging.getLogger("snapserve").error("A command crashed.", exc_info=error)
        if error or task in self.overlapped:
            return
        for field, value in asked.items():
            if value is not ANY:
                self.possible[name][field] = {value}
        if asked.get("count", ANY) is not ANY:
            self.migrations[name] = 0

    def check_acknowledged(self):
        for name in NAMES:
            for field, value in summary(self.deployments.get(name)).items():
                possible = self.possible[name][field]
                is_kept = value in possible or ANY in possible
                self.world.check(is_kept, f"What was acknowledged is lost: {name} has {field} {value}, not {possible}.")

    # The steps.

    async def warm(self, name):
        choice = self.random.choice
        asked = {"model": choice(["v1", "v2", "v3", BAD_MODEL]), "count": choice([0, 1, 1, 2, 3])}
        asked |= {"standby": choice([0, 0, 1, 2]), "key": choice("xy"), "exists": True}
        most = self.max_replicas[name]
        policy = Policy(standby=asked["standby"], max_replicas=most, idle_timeout=most and IDLE_TIMEOUT)
        if asked["model"] == BAD_MODEL and name not in self.deployments:
            asked["model"] = "v1"  # At no replicas it would be accepted, and could never converge.
        spec = RevisionSpec(name=name, model=asked["model"], gpus=["any"], timeout=TIMEOUT)
        spec.image = "" if self.world.is_cluster else asked["model"]
        spec.arguments = choice([["--seed=0"], ["--seed=0"], ["--seed=1"]])
        warm = commands.Warm(spec=spec, replicas=asked["count"], policy=policy, api_keys=[asked["key"]])
        warm.replace = name in self.deployments
        if not warm.replace:
            self.possible[name]["count"].add(0)  # Until its room is checked.
        self.send(name, warm, **asked)

    async def scale(self, name):
        count = self.random.randint(0, 4)
        self.send(name, commands.Scale(name, count, TIMEOUT), count=count)

    async def rollback(self, name):
        if deployment := self.deployments.get(name):
            is_known = deployment.previous and not deployment.rollout and name not in self.running.values()
            self.send(name, commands.Rollback(name, TIMEOUT), model=deployment.previous.image if is_known else ANY)

    async def stop(self, name):
        self.send(name, commands.Stop(name), exists=False)

    async def migrate(self, name):
        if serving := [e.id for _, e in self.world.engines() if e.spec.name == name and e.state is SERVING]:
            self.migrations[name] += 1
            self.send(name, commands.Migrate(self.random.choice(serving), None, None, 5), count=ANY)

    async def drain(self, _):
        node = self.random.choice(list(self.world.nodes))
        self.world.drained.add(node)
        self.send(node, commands.Drain(3, None, node))

    async def cancel(self, _):
        if self.running:
            self.random.choice(list(self.running)).cancel()

    async def change_load(self, name):
        self.world.requests[name] = self.random.choice([0, 1, 6, 50])
        self.world.note(f"{name} has {self.world.requests[name]} requests")
        for node in self.world.nodes.values():
            node.changed.notify()

    async def crash_engine(self, _):
        if engines := self.world.engines():
            node, engine = self.random.choice(engines)
            self.world.processes[node.name].spawn(node.crash(engine))

    async def lose_node(self, _):
        if workers := [name for name in self.world.nodes if name != HEAD]:
            await self.world.lose_node(self.random.choice(workers))

    async def kill_controller(self, _):
        await self.world.restart_controller()

    async def step(self):
        weights = {self.warm: 5, self.scale: 4, self.kill_controller: 3, self.migrate: 2, self.change_load: 2}
        weights |= {self.crash_engine: 2, self.cancel: 2, self.rollback: 2, self.stop: 1, self.drain: 1}
        weights |= {self.lose_node: 1}
        (step,) = self.random.choices(list(weights), list(weights.values()))
        name = self.random.choices(NAMES, [3, 1])[0]
        await (step if self.deployments else self.warm)(name)
        if self.running and self.random.random() < 0.4:
            await asyncio.wait(list(self.running), timeout=5)
        else:
            await self.world.pause(self.random.choice([0.01, 0.3, 2]))
        self.check_acknowledged()


def differences(world, operator):
    """How the nodes differ from the desired state."""
    desired = world.controller.state.desired
    engines = [engine for _, engine in world.engines()]
    holders = [engine for engine in engines if engine.depth != CHECKPOINTED]
    gpus = len(world.nodes[HEAD].gpus)
    is_full = not world.is_cluster and sum(engine.state is SERVING for engine in engines) == gpus
    has_free_gpu = world.is_cluster or len(holders) < gpus
    is_drained = not world.is_cluster and desired.drained
    gateways = [node.sync.routing_table for node in world.nodes.values() if node.sync.runs_gateway]
    keys = [deployment.current for deployment in desired.deployments.values()]

    yield from (f"a command for {name} has not ended" for name in operator.running.values())
    yield from (f"{each.deployment.name} is stopping" for each in desired.stopping)
    for node, engine in world.engines():
        if engine.state not in (SERVING, STANDBY) or node.name in desired.drained or engine.spec.key not in keys:
            yield f"{engine.id} is {engine.state} on {node.name}"
    if world.is_cluster and set(world.reservations) != {engine.id for engine in holders}:
        yield f"the reservations are {world.reservations}"
    if bool(gateways) != bool(keys):
        yield f"{len(gateways)} gateways run"
    if is_drained:
        return
    most_standbys = 0
    for name, deployment in desired.deployments.items():
        # A rollout that a `stop` has overtaken makes a new deployment, and at no replicas nothing checks its weights.
        if deployment.spec.image == BAD_MODEL and not (deployment.previous or deployment.rollout):
            continue
        serving = {engine.id for engine in engines if engine.state is SERVING and engine.spec.name == name}
        standbys = [e for e in engines if e.state is STANDBY and e.spec.arguments == deployment.spec.arguments]
        most_standbys += max(deployment.policy.standby, deployment.max_replicas)
        wanted = deployment.replicas
        if deployment.policy.follows_load:
            wanted = min(math.ceil(world.requests[name] * len(gateways) / CAPACITY), deployment.max_replicas)
        if len(serving) > wanted or (len(serving) < wanted and not is_full):
            yield f"{len(serving)} replicas of {name} serve, not {wanted}"
        if len(standbys) < deployment.policy.standby and has_free_gpu:
            yield f"{name} has {len(standbys)} standbys"
        if deployment.rollout or len(deployment.revisions) > 1 or deployment.spec.image == BAD_MODEL:
            yield f"{name} is in a rollout"
        for table in gateways:
            its_routes = [route for each in table.deployments if each.name == name for route in each.routes]
            if {route.replica for route in its_routes if route.is_open} != serving:
                yield f"a gateway lacks the routes of {name}"
    if sum(engine.state is STANDBY for engine in engines) > most_standbys:
        yield "there are too many standbys"


async def converge(world, operator):
    """Returns once the nodes have been as desired for a while, and no engine has changed meanwhile."""
    deadline = time.monotonic() + CONVERGENCE_SECONDS
    while not world.violations:
        found = list(differences(world, operator))
        world.check(time.monotonic() < deadline, f"It does not converge: {found or 'engines keep changing'}.")
        events, reconciliations = len(world.history), world.reconciliations
        await asyncio.sleep(1 if found else QUIET_SECONDS)
        if not found and len(world.history) == events and not list(differences(world, operator)):
            rate = (world.reconciliations - reconciliations) / QUIET_SECONDS
            world.check(rate < MOST_RECONCILIATIONS_A_SECOND, f"It is not quiet: it plans {rate:.0f} times a second.")
            return


async def simulate(world):
    for _ in range(3 if world.is_cluster else 1):
        name = world.add_node(world.random.randint(1, 3 if world.is_cluster else 5))
        if world.is_cluster and world.random.random() < 0.3:
            world.labelled.add(name)
    operator = Operator(world)
    await world.start()
    try:
        world.fault_rate = world.random.choice([0, 0.1])
        for _ in range(STEPS):
            if world.violations:
                return
            await operator.step()
        world.fault_rate = 0
        if world.is_cluster:
            world.add_node(20)  # As the autoscaler would.
        await converge(world, operator)
        operator.check_acknowledged()
        if not world.violations:
            await asyncio.wait_for(world.send(commands.Stop(None)), TIMEOUT)
            left = [*world.reservations, *(engine.id for _, engine in world.engines())]
            world.check(not left, f"{left} are left after `stop`.")
    finally:
        await world.shut_down()


def violations_of(seed, is_cluster, home):
    world = World(random.Random(seed), home / str(seed), is_cluster)
    logger = logging.getLogger("snapserve")
    logger.addHandler(world)
    try:
        virtual_time.run(simulate(world))
    except Exception:
        world.violations.append(traceback.format_exc())
    finally:
        logger.removeHandler(world)
    if world.violations:
        print(f"Seed {seed}:", *world.history[:300], sep="\n")
    return world.violations


@pytest.fixture(autouse=True)
def without_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("is_cluster", [False, True], ids=["one host", "cluster"])
def test_it_converges_and_keeps_its_promises_whatever_happens(is_cluster, tmp_path):
    failures = [f"Seed {seed}: {found[0]}" for seed in seeds() if (found := violations_of(seed, is_cluster, tmp_path))]
    assert not failures, "\n".join(failures)


def test_a_new_controller_opens_no_replica_that_the_last_was_taking_away(tmp_path):
    world = World(random.Random(0), tmp_path, is_cluster=True)

    def open_routes():
        (deployment,) = world.nodes[HEAD].sync.routing_table.deployments
        return sum(route.is_open for route in deployment.routes)

    async def scale_down_and_restart():
        world.add_node(2)
        world.ceiling = lambda _: 2
        await world.start()
        spec = RevisionSpec(name="a", model="v1", gpus=["any"], timeout=TIMEOUT)
        await world.send(commands.Warm(spec=spec, replicas=2, policy=Policy(), api_keys=["x"]))
        with mock.patch.object(removals, "retire", lambda *_: asyncio.Future()):
            world.send(commands.Scale("a", 1, TIMEOUT))
            await asyncio.sleep(2)
            assert (open_routes(), len(world.engines())) == (1, 2)
            world.ceiling = lambda _: 1
        await world.restart_controller()
        await asyncio.sleep(5)
        assert (open_routes(), len(world.engines())) == (1, 1)
        await world.shut_down()

    virtual_time.run(scale_down_and_restart())
    assert not world.violations


def do_nothing(*_):
    pass


async def save_nothing(_):
    pass


def never_needed(*_):
    raise starts.NotStarted


def always_open(*arguments, route_to=routes.route_to):
    return msgspec.structs.replace(route_to(*arguments), is_open=True)


def has_revision(node, info):
    return info.key in node.state.revisions


def keep_planning(self):
    next_tick = (math.floor(time.monotonic() * 80 + 0.01) + 1) / 80
    asyncio.get_running_loop().call_at(next_tick, self.state.changed.notify)


BUGS = {
    "replicas of a serve, not": [(Reconciler, "_wake", do_nothing)],
    "no time passes": [(starts, "_check_needed", never_needed)],
    "It is not quiet": [(Reconciler, "_note_gateway_port", keep_planning)],
    "the reservations are": [(Reconciler, "_release_unused_reservations", do_nothing)],
    "more than --max-replicas": [(Deployment, "max_replicas", 9)],
    "has not passed its canary": [(routes, "_is_routable", has_revision), (routes, "route_to", always_open)],
    "What was acknowledged is lost": [(Saver, "save", save_nothing), (Saver, "save_in_background", do_nothing)],
    "is used twice": [(ControllerState, "new_replica_id", lambda state, _: f"m-{len(state.operations)}")],
}


@pytest.mark.parametrize("violation", BUGS)
def test_a_bug_that_is_put_into_the_controller_is_found(violation, tmp_path, monkeypatch):
    for owner, name, replacement in BUGS[violation]:
        monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setitem(globals(), "CONVERGENCE_SECONDS", 20)
    is_cluster = "reservations" in violation
    assert any(violation in found for seed in range(30) for found in violations_of(seed, is_cluster, tmp_path))
