"""A stock Firefox, over WebDriver BiDi. Playwright needs commands that the ESR lacks.

It resolves no name and does nothing in the background. On leaving, the test fails if a page threw an error.
"""

import asyncio
import itertools
import json
import os
import signal
from contextlib import asynccontextmanager

import aiohttp

from tests.support.needs import program
from tests.support.runs import until

PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.newtab.preload": False,
    "fission.autostart": False,
}
FIND = """(selector, text) =>
    [...document.querySelectorAll(selector)].find((each) => each.textContent.includes(text))"""


class Tab:
    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self._context, self.faults = None, []

    async def open(self):
        await self._call("session.new", capabilities={})
        await self._call("session.subscribe", events=["log.entryAdded"])
        self._context = (await self._call("browsingContext.getTree"))["contexts"][0]["context"]

    async def goto(self, url):
        await self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    async def find(self, selector, text=""):
        """Wait for an element that holds the text."""
        asked = {
            "functionDeclaration": FIND,
            "arguments": [{"type": "string", "value": each} for each in (selector, text)],
            "target": {"context": self._context},
            "awaitPromise": False,
        }

        async def found():
            # A page that is being left answers with an error.
            reply = await self._reply("script.callFunction", asked)
            return reply.get("result", {}).get("result", {}).get("sharedId")

        return {"sharedId": await until(found)}

    async def click(self, selector, text=""):
        origin = {"type": "element", "element": await self.find(selector, text)}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        await self._act(
            "pointer", [move, *({"type": f"pointer{way}", "button": 0} for way in ("Down", "Up"))]
        )

    async def type(self, text):
        await self._act(
            "key", [{"type": f"key{way}", "value": key} for key in text for way in ("Down", "Up")]
        )

    async def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        await self._call("input.performActions", context=self._context, actions=[source])

    async def _call(self, method, **parameters):
        reply = await self._reply(method, parameters)
        assert reply["type"] == "success", reply
        return reply["result"]

    async def _reply(self, method, parameters):
        await self._socket.send_json(
            {"id": (sent := next(self._ids)), "method": method, "params": parameters}
        )
        while (message := await self._socket.receive_json()).get("id") != sent:
            if message["params"]["type"] == "javascript":
                self.faults.append(message["params"]["text"])
        return message


@asynccontextmanager
async def firefox(folder):
    path, profile = program("firefox-esr", "run .ci/servers"), folder / "firefox"
    profile.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    process = await asyncio.create_subprocess_exec(
        *(path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"),
        # With this variable it obeys `services.settings.server`, and would rather crash than leave loopback.
        env=os.environ
        | {"HOME": str(profile), "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "MOZ_HEADLESS_HEIGHT": "1200"},
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        while b"WebDriver BiDi listening on" not in (line := await process.stderr.readline()):
            assert line, "Firefox did not start"
        address = line.split()[-1].decode()
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{address}/session") as socket:
            await (tab := Tab(socket)).open()
            yield tab
        assert not tab.faults, tab.faults
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
