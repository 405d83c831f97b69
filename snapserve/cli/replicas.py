"""Commands on replicas: warm, ps, scale and logs."""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import click

from snapserve import settings
from snapserve.api import agent_client
from snapserve.api.commands import FollowEvents, ListReplicas, Logs, Policy, ReadLogs, Report, Scale, Stop
from snapserve.cli import terminal, upgrading
from snapserve.cli.phases import Phases, describe
from snapserve.cli.terminal import json_option, print_json, print_table, timeout_option
from snapserve.controller import saved
from snapserve.engine.messages import CHECKPOINTED, KEPT
from snapserve.errors import NotFoundError, SnapserveError
from snapserve.node import logs as stored_logs
from snapserve.rpc import channel, client
from snapserve.rpc.messages import Done, Event
from snapserve.units import count

_PHASES = (
    *("engine image", "process image", "read", "processes", "imports", "context", "weights", "warm-up", "canary"),
    *("dump", "store"),
)
_NEW_AGENT_SECONDS = 15
_WATCH_SECONDS = 0.25
_Row = tuple[list[str], dict[str, float], list[str]]


@click.command(cls=terminal.WithVllmArguments)
@click.argument("model", required=False)
@click.option("--replicas", type=click.IntRange(0), help="How many in all. By default 1, or as many as are running.")
@click.option("--standby", type=click.IntRange(0), help="Keep so many more engines started, without their weights.")
@click.option(
    "--standby-depth",
    type=click.Choice([KEPT, CHECKPOINTED]),
    help="Keep a standby's CUDA context on the GPU, or checkpoint it to the host.  [default: context]",
)
@click.option("--max-replicas", type=click.IntRange(1), help="Add replicas when requests queue, up to so many.")
@click.option("--max-queue", type=click.IntRange(1), help="Answer 429 once so many requests wait.  [default: 1024]")
@click.option(
    "--idle-timeout",
    type=terminal.seconds,
    help="Make replicas standbys once they have not been needed for so long, down to none.",
)
@click.option(
    "--grace-period",
    type=terminal.seconds_or_zero,
    metavar="TIME",
    help="How long running requests may take to finish after `stop` or SIGTERM.  [default: 30s]",
)
@click.option("--replace", metavar="NAME", help="Roll MODEL out to this running deployment, one replica at a time.")
@click.option("--name", help="The deployment's name, which is also the served model name. By default MODEL.")
@click.option("--share-gpu", is_flag=True, help="Put several replicas on a GPU, mapping one copy of the weights.")
@terminal.gateway_options
@click.option(
    "--migration/--no-migration",
    default=None,
    help="Let requests move to another replica, and outlive theirs.  [default: on]",
)
@terminal.ray_option
@timeout_option
@click.option("--foreground", is_flag=True, help="Keep running, and stop the deployment on Ctrl-C or SIGTERM.")
@json_option
def warm(
    model: str | None,
    replicas: int | None,
    replace: str | None,
    name: str | None,
    share_gpu: bool,
    host: str | None,
    port: int | None,
    api_keys: tuple[str, ...],
    migration: bool | None,
    ray: str | None,
    timeout: float,
    foreground: bool,
    as_json: bool,
    arguments: list[str],
    **policy: Any,
) -> None:
    """Start vLLM replicas of a model behind one OpenAI-compatible URL.

    MODEL is a folder, a file, a Hugging Face id, an image or s3://BUCKET/FOLDER/NAME (also gs:// and az://).
    It may be left out when the store holds one model.
    """
    if replace is not None and (foreground or not (model and replace) or name not in (None, replace)):
        raise click.UsageError("--replace needs a MODEL, keeps the deployment's name, and cannot go with --foreground.")
    if (replicas or 0) > (policy["max_replicas"] or math.inf):
        raise click.UsageError("--replicas is above --max-replicas.")
    started, home = time.monotonic(), settings.home()
    early = click.get_current_context().with_resource(contextlib.ExitStack())
    # Its imports and the driver's start take as long as this command's own.
    starts_agent_first = ray is None and os.access(settings.run_folder(home), os.W_OK) and not _is_on_a_cluster(home)
    if starts_agent_first:
        early.enter_context(agent_client.starting_meanwhile(home))
    from snapserve.cli import clusters, launch
    from snapserve.snapshot.store import Store, check_name

    store = Store()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_local = ray is None and not clusters.is_member()
    request = launch.request(arguments, timeout, api_keys or None, Path(), is_local, replicas, Policy(**policy))
    request.replace = bool(replace)
    request.unnamed = not (model or name or replace)
    request.is_foreground = foreground
    request.migration = migration
    request.host = host
    request.port = port
    spec = request.spec
    spec.model = model or launch.only_model(store)
    spec.name = replace or name or launch.name_of(spec.model)
    spec.share_gpu = share_gpu
    spec.migrates = migration is not False
    check_name(spec.name)
    phases = Phases()
    if not is_local:
        report = clusters.ask(request, Report, ray, phases)
        print_report(report, {"total": time.monotonic() - started}, as_json, is_warm=True)
        return _follow_on_cluster(report.deployment or "") if foreground else None
    if not (starts_agent_first or _is_on_a_cluster(home)):
        # The store is new, and is made only now that the command is known to be sound.
        store.create()
        early.enter_context(agent_client.starting_meanwhile(home))
    with launch.source_image(store, spec.model, phases) as image:
        spec.image = image.id
        seconds = {"snapshot": time.monotonic() - started}
        launch.store_files(store, spec)
        is_ready = False
        try:
            with launch.send(home, request, phases, Report) as (report, connection):
                is_ready = True
                early.close()
                print_report(report, seconds | {"total": time.monotonic() - started}, as_json, is_warm=True)
                if foreground and image.arrival is None:
                    launch.tidy(store, image.id)
                if foreground:
                    _follow_here(connection, report.deployment or "")
        except KeyboardInterrupt:
            if not (is_ready and foreground):
                raise
    return None if foreground else launch.tidy(store, spec.image)


def _is_on_a_cluster(home: Path) -> bool:
    return (settings.run_folder(home) / f"{channel.CLUSTER}.sock").exists()


def _print_event(event: Event) -> None:
    terminal.note(describe(event))


def _follow_here(connection: client.Connection, name: str) -> None:
    """The agent stops the deployment when this command's connection ends. A new agent gets a new connection."""
    with contextlib.suppress(client.AgentGone, ConnectionError):
        while isinstance(event := connection.receive(Event | Done), Event):
            _print_event(event)
        return
    home = settings.home()
    deadline = time.monotonic() + _NEW_AGENT_SECONDS
    while time.monotonic() < deadline:
        if again := client.connect(home):
            with again, contextlib.suppress(SnapserveError):
                again.ask(FollowEvents(name, stops_it=True), Done, _print_event)
                return
            deadline = time.monotonic() + _NEW_AGENT_SECONDS
        time.sleep(0.2)
    raise SnapserveError("The node agent went away, and no other has come. See `snapserve logs agent`.")


def _follow_on_cluster(name: str) -> None:
    """A cluster's deployment does not end with this command by itself, because the controller may be replaced."""
    try:
        while connection := client.connect(settings.home(), channel.CLUSTER):
            with connection, contextlib.suppress(SnapserveError):
                connection.ask(FollowEvents(name, stops_it=False), Done, _print_event)
                return
            time.sleep(1)
    except KeyboardInterrupt:
        with agent_client.connect_or_fail(settings.home()) as connection:
            connection.ask(Stop(name), Done)


def print_report(report: Report, seconds: dict[str, float], as_json: bool, is_warm: bool = False) -> None:
    if as_json:
        facts = {"url": report.url, "deployment": report.deployment, "models": report.models}
        times = {name: round(value, 3) for name, value in seconds.items()}
        return print_json(facts | {"replicas": report.replicas, "standbys": report.standbys, "seconds": times})
    standbys = [standby for standby in report.standbys if standby.state == "standby"]
    engines = count(len(report.replicas), "replica") + f" and {count(len(standbys), 'standby')}" * bool(standbys)
    summary = f"{engines} of {report.deployment} ready after {seconds['total']:.2f} s"
    terminal.note(
        f"\n{summary}"
        + (f", of which the snapshot took {seconds['snapshot']:.1f} s." if "snapshot" in seconds else ".")
    )
    shown = report.replicas + standbys if is_warm else report.replicas
    built: list[_Row] = [([kind], phases, []) for replica in shown for kind, phases in replica.building.items()]
    if built and is_warm:
        _print_phases(["BUILT"], built, [])
        terminal.note("")
    rows = [([r.id, r.state], r.phases, [r.started or "-", r.weights or "-"]) for r in shown]
    _print_phases(["REPLICA", "STATE"], rows, ["STARTED", "FROM"])
    terminal.note(f'\nAsk for the model "{report.models[0]}" at:')
    click.echo(report.url)


def _print_phases(before: list[str], rows: list[_Row], after: list[str]) -> None:
    """Each row has the cells before its phases, their seconds, and the cells after."""
    if phases := [phase for phase in _PHASES if any(phase in seconds for _, seconds, _ in rows)]:
        table = [[*before, *(phase.upper() for phase in phases), *after]]
        for first, seconds, last in rows:
            table.append([*first, *(f"{seconds[phase]:.2f} s" if phase in seconds else "-" for phase in phases), *last])
        print_table(table, err=True)


def _list() -> Report:
    if connection := agent_client.connect_to_any(settings.home()):
        with connection, contextlib.suppress(client.AgentGone):
            return connection.ask(ListReplicas(), Report)
    return Report(url=None, deployment=None, replicas=[])


def _note_what_is_down(report: Report) -> None:
    home = settings.home()
    for file in saved.files(home):
        if down := [each.name for each in saved.read(file).restorable if each.name not in report.deployments]:
            command = "snapserve up" if file == saved.path(home, of_cluster=False) else "snapserve up --ray auto"
            text = f"Saved, and down: {', '.join(down)}. `{command}` brings them back, and `stop` forgets them."
            terminal.note(terminal.printable(text))
    for agent in upgrading.agents_without_store(home) if not report.deployments else ():
        terminal.note(
            f"The store of a running node agent, process {agent}, has been deleted. `snapserve stop` ends it."
        )


@click.command()
@click.option("-w", "--watch", is_flag=True, help="Show the list again whenever it changes, until Ctrl-C.")
@json_option
def ps(watch: bool, as_json: bool) -> None:
    """List the replicas."""
    shown = _list()
    if not watch:
        return _print_replicas(shown, as_json)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if not as_json:
                click.clear()
            _print_replicas(shown, as_json)
            shown = _wait_for_change(shown)


def _wait_for_change(shown: Report) -> Report:
    while True:
        time.sleep(_WATCH_SECONDS)
        if (report := _list()) != shown:
            return report


def _print_replicas(report: Report, as_json: bool) -> None:
    _note_what_is_down(report)
    if as_json:
        return print_json(report.replicas)
    table: list[list[object]] = [
        ["REPLICA", "DEPLOYMENT", "STATE", "NODE", "IMAGE", "GPUS", "PID", "RUNNING", "RESTARTS"]
    ]
    for r in report.replicas:
        gpus = ",".join(gpu[:12] for gpu in r.gpus) or "cpu"
        detail = r.phase or (r.depth if r.gpus else None)
        state = f"{r.state} ({detail})" if detail else r.state
        table.append(
            [r.id, r.deployment, state, r.node or "-", r.image[:12], gpus, r.pid or "-", r.running, r.restarts]
        )
    print_table(table)
    for replica in report.replicas:
        if replica.error:
            terminal.note(replica.error)
    for error in report.errors:
        terminal.note(error)
    if report.url:
        terminal.note(f"Gateway: {report.url}")


@click.command(options_metavar="[OPTIONS] [NAME]")
@click.argument("words", nargs=-1, required=True, metavar="N")
@timeout_option
@json_option
def scale(words: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Set a deployment's number of replicas.

    Standbys wake first. A replica that is taken away hands its requests to the others or finishes them,
    and stands by if the deployment keeps standbys. NAME may be left out when there is one deployment.
    """
    if len(words) > 2 or not words[-1].isdecimal():
        raise click.UsageError("Give a deployment's name, if there are several, and then a number of replicas.")
    request = Scale(name=words[0] if len(words) == 2 else None, replicas=int(words[-1]), timeout=timeout)
    started = time.monotonic()
    with agent_client.connect_or_fail(settings.home()) as connection, Phases() as phases:
        report = connection.ask(request, Report, phases.show)
    print_report(report, {"total": time.monotonic() - started}, as_json)


@click.command()
@click.argument("replica", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@click.option("-n", "--lines", type=click.IntRange(0), help="Start this many lines from the end of each log.")
def logs(replica: str | None, follow: bool, lines: int | None) -> None:
    """Print a replica's log, or those of all.

    Logs outlast their replicas. REPLICA may also be `agent`, `gateway` or `access`, for the gateway's requests.
    On a cluster it may be `coordinator`, for the controller, or `keeper`, for the node actors.
    """
    request = ReadLogs([replica] if replica else [each.id for each in _list().replicas], {}, lines)
    if not (pieces := _read_logs(request)):
        here = ", ".join(stored_logs.stored(settings.home())) or "none"
        raise NotFoundError(f"There is no log of {replica or 'any replica'}. Logs here: {here}.")
    while (has_text := any(text for _, text in pieces.values())) or follow:
        for name, (end, text) in pieces.items():
            request.starts[name] = end
            label = f"{name} | ".encode() * (len(pieces) > 1)
            sys.stdout.buffer.writelines(label + line + b"\n" for line in text.split(b"\n")[:-1])
        sys.stdout.buffer.flush()
        time.sleep(0 if has_text else 0.2)
        pieces = _read_logs(request)


def _read_logs(request: ReadLogs) -> dict[str, tuple[int, bytes]]:
    if connection := client.connect(settings.home(), channel.CLUSTER):
        with connection:
            return connection.ask(request, Logs).pieces
    return stored_logs.read(settings.home(), request).pieces


COMMANDS = (warm, ps, scale, logs)
