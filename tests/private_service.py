"""A whole service in the test's own process: quick to make, and free to be damaged."""

import copy
import json
import threading
from functools import cache

import numpy as np

import fusery as fy
from fusery.service import calls
from tests.networks import affine
from tests.servers import free_port


def flip_a_byte(path, at=None):
    data = bytearray(path.read_bytes())
    if data:
        data[len(data) // 2 if at is None else at] ^= 1
    draft = path.with_name("flipped")  # the file itself may be mapped
    draft.write_bytes(data)
    draft.replace(path)


def model(scale, size=8):
    """x * scale + 1. All of one size are the same build, with other weights."""
    return affine(size, weights={"w": np.full(size, scale, "f4"), "b": np.ones(size, "f4")})


def scale_of(program, size=8):
    (value,) = set(program(np.ones(size, "f4")) - 1)
    return value


class _RememberingSandbox:
    """Every service starts empty, and most tests have it compile the same few models."""

    _STEPS = tuple(f"fusery_workers.steps:{s}" for s in ("plan", "compile_kernel", "link_plan"))

    def __init__(self):
        from fusery_workers.worker import compiler_sandbox

        self._real, self.results = compiler_sandbox(), {}

    def call(self, call, *rest):
        if call.function not in self._STEPS:
            return self._real.call(call, *rest)
        key = call.function, repr(call.arguments)
        if key not in self.results:
            self.results[key] = self._real.call(call, *rest)
        return copy.deepcopy(self.results[key])

    def __getattr__(self, name):
        return getattr(self._real, name)


sandbox = cache(_RememberingSandbox)


class PrivateService:
    """`requests` lists what the API was asked. `meddle(path, body)` may change an answer."""

    def __init__(self, store, cache_dir):
        from fusery_api.app import create_app
        from fusery_registry.stores import open_store
        from fusery_workers.local import LocalService

        self.folder, self.cache, self.store = store, cache_dir, open_store(str(store))
        self.store.durable = False
        self.service = LocalService(self.store, sandbox(), cache=False)
        self.registry = self.service.registry
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests, self.meddle = [], None
        self.app = create_app(self.service)
        self.app.after_request(self._pass_on)
        self._server = None

    def client(self, cache_dir=None, token=None):
        return fy.Client(self.url, token, cache_dir or self.cache)

    def release(self, tag, scale, size=8, **how):
        client = self.client()
        return client.tag(tag, client.compile(model(scale, size), **how))

    def entries(self, **query):
        return self.service.ask(calls.GetHistory(**query))["entries"]

    def problems(self):
        return [each["problem"] for each in self.service.ask(calls.Verify())["problems"]]

    def rewrite_answers(self, route, change):
        def meddle(path, body):
            return json.dumps(change(json.loads(body))).encode() if route in path else body

        self.meddle = meddle

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self.app, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _pass_on(self, response):
        from flask import request

        self.requests.append(f"{request.method} {request.full_path}")
        if self.meddle:
            length = len(response.get_data())
            response.set_data(self.meddle(request.full_path, response.get_data()))
            if not response.is_json:  # so that a shorter body is a broken connection
                response.content_length = length
        return response

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
