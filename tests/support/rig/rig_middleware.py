"""Middleware for faults that a request's headers ask for."""

import asyncio
import time


def header(scope, name):
    return dict(scope.get("headers", ())).get(name)


class Blocking:
    """It blocks the server's event loop for so many seconds."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        time.sleep(float(header(scope, b"x-block") or 0))
        await self.app(scope, receive, send)


class Waiting:
    """It waits before the handler, the status or its own return, and may answer by itself as a cache does."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def wait(name):
            if seconds := header(scope, name):
                await asyncio.sleep(float(seconds))

        async def later(message):
            if "status" in message:
                await wait(b"x-wait-status")
            await send(message)

        await wait(b"x-wait-before")
        if header(scope, b"x-cached"):
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"cached"})
        else:
            await self.app(scope, receive, later if header(scope, b"x-wait-status") else send)
        await wait(b"x-wait-after")


class Authenticating:
    """It applies vLLM's own check of the key `secret`, but only to requests that have a key."""

    def __init__(self, app):
        from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

        self.app, self.checked = app, AuthenticationMiddleware(app, ["secret"])

    async def __call__(self, scope, receive, send):
        await (self.checked if header(scope, b"authorization") else self.app)(scope, receive, send)


class Meddling:
    """It sends another status than the server's, refuses by itself, or stops sending at the first chunk."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def meddling(message):
            if "status" in message:
                await send(message | {"status": int(status or message["status"])})
            elif not is_cut:
                await send(message)

        status, is_cut = header(scope, b"x-status"), header(scope, b"x-cut")
        if header(scope, b"x-refuse"):
            await send({"type": "http.response.start", "status": 429})
            await send({"type": "http.response.body"})
        else:
            await self.app(scope, receive, meddling if status or is_cut else send)


class Breaking:
    """It raises in place of the first chunk that holds this text, or else once the reply has been sent."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def breaking(message):
            if text in message.get("body", b""):
                raise KeyError(text)
            await send(message)

        text = header(scope, b"x-break-at")
        await self.app(scope, receive, breaking if text else send)
        if text:
            raise KeyError(text)


class SlowPreparation:
    """It makes the server's threads spend as many seconds on a prompt as it has words `w998`, and one on any image."""

    def __init__(self, app):
        from vllm.renderers.hf import HfRenderer

        def tokenize(renderer, prompt, *more):
            time.sleep(prompt["prompt"].count("w998"))
            return plain_tokenize(renderer, prompt, *more)

        def preprocess(*arguments):
            time.sleep(1)
            return plain_preprocess(*arguments)

        self.app = app
        plain_tokenize, HfRenderer._tokenize_prompt = HfRenderer._tokenize_prompt, tokenize
        plain_preprocess, HfRenderer._process_mm_uuids = HfRenderer._process_mm_uuids, preprocess

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
