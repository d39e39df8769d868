"""A middleware that blocks the server's event loop for as many seconds as a request's header says."""

import time


class Blocking:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        time.sleep(float(dict(scope.get("headers", ())).get(b"x-block", 0)))
        await self.app(scope, receive, send)
