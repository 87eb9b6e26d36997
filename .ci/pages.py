#!/usr/bin/env python3
"""Opens ringcast's HTML pages in headless Chromium, and steps the lesson to its end.

Fails on a console error, a request for anything but the page itself, or a page wider than a phone.
"""

import argparse
import base64
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SCREENS = {"desktop": 1100, "phone": 375}
TIME_LIMIT_S = 600
HOSTILE_NAME = "</title><script>console.error(1)</script><img src=x>"
COMMANDS = [
    "run headline --out .",
    "run hostile.toml --out .",
    "explain ring --html ring.html",
    "explain tree --html tree.html",
    "explain sharp --html sharp.html",
    "explain fsdp --html fsdp.html",
    "calibrate dgx-h100 one-node.txt --out fit.toml --html calibrate.html",
    "diagnose slow-run.txt topo.txt nccl.log --nic-bandwidth 400Gb/s --html diagnose.html",
    "plan dgx-h100 --model llama3-8b --gpus 8 --seq-len 4096 --global-batch 64 --html plan.html",
    "topology show superpod-h100 --html topology.html",
    "collective superpod-h100 --op all-reduce --size 1GiB --explain --html collective.html",
    "train dgx-h100 --model llama3-8b --strategy fsdp --explain --html train.html",
]


class Browser:
    """One tab, driven by the DevTools protocol over Chromium's debugging pipe."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self.requests, self.replies = process.stdin, process.stdout
        self.unread = b""
        self.calls = 0
        self.events: list[dict[str, Any]] = []
        self.tab: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.tab = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ["Page", "Runtime", "Log", "Network"]:
            self.call(f"{domain}.enable")

    def receive(self) -> Any:
        while b"\0" not in self.unread:
            more = os.read(self.replies.fileno(), 1 << 20)
            if not more:
                sys.exit("Chromium stopped")
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method: str, **params: object) -> Any:
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.tab}
        self.requests.write(json.dumps(request).encode() + b"\0")
        self.requests.flush()
        while (message := self.receive()).get("id") != self.calls:
            self.events.append(message)
        return message["result"]

    def open(self, page: Path, width: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=page.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self.events.append(self.receive())

    def value(self, script: str) -> Any:
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def click(self, selector: str) -> None:
        x, y = self.value(
            f"(e => (e.scrollIntoView(), r = e.getBoundingClientRect(), [r.x + 9, r.y + 9]))"
            f"(document.querySelector('{selector}'))"
        )
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key: str, code: int) -> None:
        for kind in ["rawKeyDown", "keyUp"]:
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)

    def complaints(self, page: Path) -> list[str]:
        """What the open page has logged, thrown or asked the network for."""
        found = []
        for event in self.events:
            if event["method"] in ["Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"]:
                found.append(json.dumps(event["params"]))
            elif event["method"] == "Network.requestWillBeSent":
                url = event["params"]["request"]["url"]
                if url != page.as_uri() and not url.startswith("data:"):
                    found.append(f"requested {url}")
        return found


@contextlib.contextmanager
def chromium(profile: Path) -> Iterator[Browser]:
    flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}", "--hide-scrollbars"]
    flags += ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads requests from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        sys.exit(f"{what}: expected {expected!r}, got {actual!r}")


def check_page(browser: Browser, page: Path, shots: Path | None) -> None:
    for screen, width in SCREENS.items():
        browser.open(page, width)
        expect(browser.value("document.documentElement.scrollWidth"), width, f"{page.name}: width on a {screen}")
        expect(browser.value("document.querySelector('h1 + .answer') !== null"), True, f"{page.name}: answer first")
        expect(browser.complaints(page), [], page.name)
        if shots:
            height = browser.value("document.documentElement.scrollHeight")
            clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
            shot = browser.call("Page.captureScreenshot", captureBeyondViewport=True, clip=clip)
            (shots / f"{page.stem}-{screen}.png").write_bytes(base64.b64decode(shot["data"]))


def check_lesson(browser: Browser, page: Path) -> None:
    """A ring all-reduce of N ranks ends after 2(N-1) steps, with all N ranks' data in all N x N cells."""

    def at(step: int, ranks: int) -> None:
        count = browser.value("document.querySelector('.player-count').textContent")
        expect(count, f"Step {step} of {2 * (ranks - 1)}", "the lesson's step")

    def full_cells(ranks: int) -> int:
        titles = browser.value("[...document.querySelectorAll('.player-holdings td')].map(cell => cell.title)")
        return int(titles.count(f"from rank {' + '.join(map(str, range(ranks)))}, final"))

    browser.open(page, SCREENS["desktop"])
    at(0, 4)
    for step, full in enumerate([0, 0, 4, 8, 12, 16], start=1):
        browser.click(".player-forward")
        at(step, 4)
        expect(full_cells(4), full, f"finished cells after step {step}")
    browser.click(".player-back")
    at(5, 4)

    browser.value("document.querySelector('.player-ranks').focus()")
    browser.press("ArrowDown", 40)
    browser.value("document.activeElement.blur()")
    at(0, 5)
    for _ in range(9):
        browser.press("ArrowRight", 39)
    for _ in range(2):
        browser.press("ArrowLeft", 37)
    at(6, 5)
    browser.click(".player-play")
    while browser.value("document.querySelector('.player-play').textContent") == "Pause":
        time.sleep(0.2)
    at(8, 5)
    expect(full_cells(5), 25, "finished cells after playing")
    expect(browser.complaints(page), [], page.name)


def check_that_faults_are_seen(browser: Browser, page: Path) -> None:
    page.write_text("<img src='missing.png'><script>undefinedName()</script>")
    browser.open(page, SCREENS["desktop"])
    seen = " ".join(browser.complaints(page))
    expect(["requested" in seen, "undefinedName" in seen], [True, True], "faults seen on a faulty page")


def make_pages(binary: Path, folder: Path) -> list[Path]:
    for fixture in FIXTURES.rglob("*"):
        if fixture.is_file():
            shutil.copy(fixture, folder)
    cases = "".join(f"[[study.case]]\nname = '{n}{HOSTILE_NAME}'\ngpus = {n}\n" for n in [2, 4])
    study = f"[[study]]\ntitle = '{HOSTILE_NAME}'\ncommand = 'collective'\nop = 'all-reduce'\nsize = ['1K', '1M']\n"
    (folder / "hostile.toml").write_text(f"title = '{HOSTILE_NAME}'\ntopology = 'dgx-h100'\n{study}{cases}")
    for command in COMMANDS:
        run = subprocess.run([binary, *shlex.split(command)], cwd=folder, capture_output=True, text=True, check=False)
        expect(run.returncode, 0, f"ringcast {command}\n{run.stderr}status")
    pages = sorted(folder.glob("*.html"))
    expect(len(pages), len(COMMANDS), "pages written")
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--screenshots", type=Path, help="a folder to save a picture of each page in")
    args = parser.parse_args()
    if not shutil.which("chromium"):
        sys.exit("this check needs Chromium: apt-get install chromium")
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"no result after {TIME_LIMIT_S} s"))
    signal.alarm(TIME_LIMIT_S)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        pages = make_pages(args.binary.resolve(), folder)
        with chromium(folder / "profile") as browser:
            check_that_faults_are_seen(browser, folder / "faulty.html")
            for page in pages:
                check_page(browser, page, args.screenshots)
            check_lesson(browser, folder / "ring.html")
    print(f"{len(pages)} pages open cleanly, and the lesson steps to its end")


if __name__ == "__main__":
    main()
