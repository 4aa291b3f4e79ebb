"""In a guest: finds the mistakes that count, and traces them, many at a time.

python -m tests.field.mistakes.recording FOLDER CACHE SEEDS [watch]
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.field.mistakes import loads
from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import MODULES, healthy
from tests.field.mistakes.running import Running, Unbuildable, exchange
from tests.field.mistakes.steps import BLOCKS, FIRST_TIMED
from tests.kernel.watching import beside_a_trace

MISTAKES_PER_TRACE, WHOLE_PER_TRACE = 12, 3
TIMEOUT = 4.5  # ARP gives up after 3 s
FIRST_TRY = 0.5  # what is merely slow shows under the trace
SLOWER = 3  # so many times as long, and a load counts as failed
LOAD_SECONDS = 3  # of a slowed load, only what takes so long is traced


def parse_seeds(text):
    """Such as 7, 0-99 or 3,20-29."""
    spans = [each.split("-") for each in text.split(",")]
    return sorted({seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)})


def load_modules():
    if not os.environ.get("PKTRACE_GUEST"):
        sys.exit("This changes the system, and is only for a guest: ./check field mistakes")
    subprocess.run(["modprobe", "-a", *MODULES.split()], check=True)


def build(network, stack):
    running = Running(network)
    stack.callback(running.remove)
    running.build()
    return running


def run_traffic(networks):
    """Those that work. Loads run one after another, so that none slows the next."""
    working = exchange([each for each in networks if not each.network.load], TIMEOUT)
    for running in (each for each in networks if each.network.load):
        amount = running.slowed.done if running.slowed else running.network.load.amount
        if loads.run(running, amount, 10 * LOAD_SECONDS).done == amount and not running.slowed:
            working.add(running)
    return working


def trace(networks, recording):
    """Gives each one's entry of the manifest. They stay until pktrace has gone, since it asks about them."""
    ready, said = Path("/run/mistakes-ready"), recording.with_suffix(".txt")
    ready.unlink(missing_ok=True)
    typed = " or ".join(f"({running.network.traffic.filter})" for running in networks)
    # Under emulation pktrace lags, and after a signal it would not take the time to ask the host.
    options = ["--brief", "-w", recording, "--ready-file", ready, "--catch-up", "600"]
    if any(running.network.load for running in networks):
        options += ["--ring-size", "256"]  # under emulation, it reads a load far more slowly than that runs
    command, started = [sys.executable, "-m", "pktrace", *options, typed], time.monotonic()
    with said.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not ready.exists() and process.poll() is None:
                time.sleep(0.1)
            start_up = time.monotonic() - started
            answered = run_traffic(networks)
            process.send_signal(signal.SIGINT)
            process.wait(600)
        finally:
            process.kill()
    if process.returncode:
        raise RuntimeError(f"pktrace exited with {process.returncode}:\n{said.read_text()}")
    print(f"{recording.name}: started in {start_up:.0f} s, done in {time.monotonic() - started:.0f} s")
    return [
        {
            "name": running.network.name,
            "seed": running.network.seed,
            "digest": running.network.digest(),
            "recording": recording.name,
            "works": running in answered,
            "refused": running.refused,
            "routes": running.routes,
            "slowdown": running.slowdown,
        }
        for running in networks
    ]


class Recorder:
    """`works` says, by a network's digest, what is already known of its traffic."""

    def __init__(self, folder, works, watches):
        self.folder, self.works, self._watches = folder, works, watches
        self.manifest = {"networks": [], "harmless": [], "unbuildable": {}, "unhealthy": []}
        self._traces = 0

    def _is_healthy(self, seed):
        network = healthy(seed)
        if not self.works.get(network.digest()):
            with contextlib.ExitStack() as stack:
                running = build(network, stack)
                self.works[network.digest()] = bool(exchange([running], TIMEOUT)) and not running.refused
        return self.works[network.digest()]

    def _broken(self, seed, stack):
        """The network with that seed's mistake, if it counts. It has been tried once, as a user's has."""
        network = mistake(seed).network
        if not self.works.get(network.digest()):
            with contextlib.ExitStack() as own:
                try:
                    running = build(network, own)
                except Unbuildable as error:
                    self.manifest["unbuildable"][seed] = str(error)
                    return None
                if not exchange([running], FIRST_TRY):
                    running.hang_up()
                    if not self._is_healthy(seed):
                        self.manifest["unhealthy"].append(seed)
                        return None
                    running.listen()
                    stack.push(own.pop_all())
                    return running
        self.works[network.digest()] = True
        self.manifest["harmless"].append(seed)
        return None

    def _slowed(self, seed, stack):
        """The same for a load, which is timed without the mistake and with it."""
        network = mistake(seed).network
        amount = network.load.amount
        with contextlib.ExitStack() as own:
            whole = build(healthy(seed), own)
            usual = loads.run(whole, amount, 10 * LOAD_SECONDS)
        if usual.done < amount or whole.refused:
            self.manifest["unhealthy"].append(seed)
            return None
        with contextlib.ExitStack() as own:
            running = build(network, own)
            timing = loads.run(running, amount, max(LOAD_SECONDS, SLOWER * usual.seconds))
            if timing.done and timing.seconds >= SLOWER * usual.seconds and not running.refused:
                running.slowed = timing
                running.slowdown = round(timing.seconds / usual.seconds * amount / timing.done, 1)
                running.hang_up()
                running.listen()
                stack.push(own.pop_all())
                return running
        self.manifest["harmless"].append(seed)  # not remembered, as a busy machine can make it seem so
        return None

    def record_some(self, seeds):
        """Takes as many off the list as fill a trace. Whole networks are those of seeds that do not count."""
        with contextlib.ExitStack() as stack:
            broken, spare, first = [], [], seeds[0]
            while seeds and len(broken) < MISTAKES_PER_TRACE and seeds[0] - first < BLOCKS:
                seed = seeds.pop(0)
                if running := (self._slowed if seed >= FIRST_TIMED else self._broken)(seed, stack):
                    broken.append(running)
                else:
                    spare.append(seed)
            whole = [build(healthy(seed), stack) for seed in spare[:WHOLE_PER_TRACE]]
            self._traces += 1
            if self._watches:
                (beside := self.folder / f"{self._traces}.watch").mkdir()
                stack.enter_context(beside_a_trace(beside))
            entries = trace([*whole, *broken], self.folder / f"{self._traces}.pktrace")
            self.works.update({entry["digest"]: entry["works"] for entry in entries})
            self.manifest["networks"] += entries


def main(folder, cache, seeds, watch=""):
    started, folder, cache, seeds = time.monotonic(), Path(folder), Path(cache), parse_seeds(seeds)
    load_modules()
    recorder = Recorder(folder, json.loads(cache.read_text()) if cache.exists() else {}, bool(watch))
    while seeds:
        recorder.record_some(seeds)
        seconds = round(time.monotonic() - started)
        (folder / "manifest.json").write_text(
            json.dumps({**recorder.manifest, "seconds": seconds, "left": seeds})
        )
        cache.write_text(json.dumps(recorder.works))
        print(
            f"{len(recorder.manifest['networks'])} networks traced in {seconds} s, {len(seeds)} seeds left",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
