"""Serves the webhook, and keeps its certificate and its registration up to date."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from raykorn.actors.runtime.lifecycle import Background
from raykorn.cluster.backends.kubernetes.admission import certificates
from raykorn.cluster.backends.kubernetes.admission.registration import PATH, Registration
from raykorn.cluster.backends.kubernetes.admission.reviewer import AdmissionRequest, Reviewer
from raykorn.cluster.backends.kubernetes.connection import ConnectionConfig
from raykorn.cluster.backends.kubernetes.decoding import decode
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable
from raykorn.protocol.kubernetes.objects import Part
from raykorn.protocol.tls import memory_file

CHECK_EVERY = 15.0
FIRST_RETRY = 0.1
START_WAIT = 8.0  # how long `up` waits for the API server's first call
# An object has at most 3 MiB, but comes twice, and escaping can make it six times as long. A lower
# limit would let a large pod in unchecked, as the API server takes an error for an outage.
MAX_REVIEW_BYTES = 40 * 2**20

log = logging.getLogger(__name__)


class Review(Part):
    request: AdmissionRequest


class AdmissionWebhook:
    def __init__(self, config: ConnectionConfig, fail: Callable[[BaseException], None]) -> None:
        assert config.settings.admission
        self._settings, self._admission = config.settings, config.settings.admission
        self._background = Background(fail)
        self._session = config.session()
        self._reviewer = Reviewer(self._session, config)
        self._registration = Registration(self._session, self._settings, self._admission)
        # It has no certificate until the reviewer is ready, so an early call fails at once.
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._signer: bytes | None = None  # the authority of the certificate that is served
        self._is_watching = False
        self._trouble = "it is still starting"  # what the last check found
        self._checked = asyncio.Event()  # set once there is nothing more for `up` to wait for
        application = web.Application(client_max_size=MAX_REVIEW_BYTES)
        application.router.add_post(PATH, self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)

    @property
    def problem(self) -> str:
        """Why it may not be doing its work, or else an empty string."""
        return self._trouble or "; ".join(self._reviewer.rules.settings.problems)

    async def open(self, waits: bool) -> None:
        """Raises only if it cannot listen. Other trouble is in `problem` until it has passed."""
        host, port = self._admission.host, self._admission.port
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, ssl_context=self._tls, backlog=1024).start()
        except OSError as error:
            raise BadInput(
                f"the admission webhook cannot listen on {host} port {port}: {error.strerror}"
            ) from None
        self._background.spawn(self._keep_up_to_date())
        if waits:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._checked.wait(), START_WAIT)

    async def close(self) -> None:
        await self._background.cancel()
        # A Service may have other instances behind it, and `Fail` must hold while we are down.
        if self._signer and self._admission.url and self._admission.failure_policy == "Ignore":
            with suppress(RaykornError):
                await self._registration.remove()
        await self._runner.cleanup()
        await self._session.close()

    async def _keep_up_to_date(self) -> None:
        pause = FIRST_RETRY
        while True:
            try:
                await self._renew_and_register()
                if self._admission.service:  # it sends us nothing until `up` has returned
                    self._checked.set()
                trouble = await self._registration.probe()
            except RaykornError as error:
                trouble = str(error)
            if trouble != self._trouble:
                log.info("the admission webhook: %s", trouble or "the API server calls it")
            self._trouble = trouble
            if not trouble:
                self._checked.set()
            await asyncio.sleep(pause if trouble else CHECK_EVERY)
            pause = min(1.5 * pause, CHECK_EVERY) if trouble else FIRST_RETRY

    async def _renew_and_register(self) -> None:
        if not self._is_watching:
            await self._reviewer.start(self._background)
            self._is_watching = True
        settings, now = self._settings, datetime.now(timezone.utc)
        authorities = await certificates.current_authorities(
            self._session, settings.namespace, settings.own_objects_name, now
        )
        signer = certificates.signer(authorities, now)
        if (identity := certificates.bundle([signer])) != self._signer:
            host = urlsplit(settings.admission_url).hostname or ""
            with memory_file(certificates.server_certificate(signer, host, now)) as path:
                self._tls.load_cert_chain(path)
            self._signer = identity
        await self._registration.apply(certificates.bundle(authorities))

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            review = decode(await request.read(), Review)
            verdict = await self._reviewer.answer(review.request)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"this is not an AdmissionReview: {error}") from None
        except Unavailable as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        reply = {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": verdict,
        }
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")
