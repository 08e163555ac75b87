"""Talks to the certificate authority. The `acme` package blocks, so each step runs in a thread."""

import asyncio
import io
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any, TypeVar

import requests
from acme import challenges, client, crypto_util, errors, messages
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from josepy.jwa import ES256
from josepy.jwk import JWKEC

from ce_gateway_certificates.records import DAY, MINUTE, Issued
from ce_gateway_certificates.settings import CertificateSettings, is_address

T = TypeVar("T")

REQUEST_SECONDS = 30
#: For the authority to check the proofs and to sign.
ORDER_SECONDS = 120
STEP_SECONDS = 180
MAX_ANSWER_BYTES = 1 << 20
MAX_ERROR_CHARS = 500
MAX_RETRY_AFTER = 7 * DAY
#: The only one of Let's Encrypt's profiles that takes IP addresses.
ADDRESS_PROFILE = "shortlived"


class AuthorityFailed(Exception):
    """Why a step failed, in words for the operator, and the seconds that we were told to wait."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(" ".join(cause.split())[:MAX_ERROR_CHARS])
        self.retry_after = retry_after


def new_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


class Authority:
    """One conversation: `place_order` and then `collect`, or `advice`. Raises `AuthorityFailed`."""

    _acme: client.ClientV2
    _order: messages.OrderResource

    def __init__(self, settings: CertificateSettings, account_key: bytes) -> None:
        self._settings = settings
        self._account_key = JWKEC(key=serialization.load_pem_private_key(account_key, None))
        self._key = new_key()
        self._proofs: list[tuple[messages.ChallengeBody, challenges.ChallengeResponse]] = []
        self._retry_after = 0.0
        # `verify_ssl` is declared as a bool, and passed to `requests`, which also takes a path.
        roots: Any = str(settings.ca_file) if settings.ca_file else True
        self._network = client.ClientNetwork(
            self._account_key,
            alg=ES256,
            verify_ssl=roots,
            user_agent=f"ce-gateway/{version('ce-gateway')}",
            timeout=REQUEST_SECONDS,
        )
        self._network.session.hooks["response"].append(self._read_answer)

    async def place_order(self) -> dict[str, str]:
        """What must be served for each token before `collect`."""
        return await self._in_thread(self._place_order)

    async def collect(self) -> Issued:
        return await self._in_thread(self._collect)

    async def advice(self, issued: Issued) -> tuple[float | None, float]:
        """When the authority wants it renewed, if it says, and when to ask again."""
        return await self._in_thread(lambda: self._advice(issued))

    def _place_order(self) -> dict[str, str]:
        self._read_directory()
        self._log_in()
        names = self._settings.names
        addresses = [ip_address(name) for name in names if is_address(name)]
        domains = [name for name in names if not is_address(name)]
        has_profile = ADDRESS_PROFILE in (self._acme.directory.meta.profiles or ())
        self._order = self._acme.new_order(
            crypto_util.make_csr(self._key, domains, ipaddrs=addresses),
            ADDRESS_PROFILE if addresses and has_profile else None,
        )
        answers = {}
        for authorization in self._order.authorizations:
            if authorization.body.status != messages.STATUS_VALID:
                challenge = _over_http(authorization.body)
                response, answer = challenge.response_and_validation(self._account_key)
                answers[challenge.chall.encode("token")] = answer
                self._proofs.append((challenge, response))
        return answers

    def _collect(self) -> Issued:
        for challenge, response in self._proofs:
            self._acme.answer_challenge(challenge, response)
        deadline = datetime.now() + timedelta(seconds=ORDER_SECONDS)  # noqa: DTZ005
        chain = self._acme.poll_and_finalize(self._order, deadline).fullchain_pem
        return checked(self._key, chain, self._settings.names)

    def _advice(self, issued: Issued) -> tuple[float | None, float]:
        self._read_directory()
        leaf = x509.load_pem_x509_certificates(issued.pem.encode())[0]
        renew, ask = self._acme.renewal_time(leaf.public_bytes(serialization.Encoding.PEM))
        now = time.time()
        ask_at = min(max(ask.timestamp(), now + MINUTE), now + DAY)
        return renew.timestamp() if renew else None, ask_at

    def _read_directory(self) -> None:
        directory = client.ClientV2.get_directory(self._settings.directory_url, self._network)
        self._acme = client.ClientV2(directory, self._network)

    def _log_in(self) -> None:
        try:
            self._acme.new_account(messages.NewRegistration.from_data(terms_of_service_agreed=True))
        except errors.ConflictError as known:
            self._network.account = messages.RegistrationResource(
                uri=known.location, body=messages.Registration()
            )

    def _read_answer(self, response: requests.Response, **options: object) -> None:
        """`acme` would read a body of any size, and its errors leave out `Retry-After`."""
        if response.status_code in (429, 503):
            self._retry_after = _seconds(response.headers.get("Retry-After", ""))
        body = response.raw.read(MAX_ANSWER_BYTES + 1, decode_content=True)
        if len(body) > MAX_ANSWER_BYTES:
            response.close()
            raise AuthorityFailed("the authority's answer is larger than 1 MiB")
        response.raw = io.BytesIO(body)

    async def _in_thread(self, step: Callable[[], T]) -> T:
        """In a daemon, since shutdown would wait for a thread of the loop's own."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(AuthorityFailed(_cause(error), self._retry_after))

        threading.Thread(target=run, name="certificates", daemon=True).start()
        try:
            async with asyncio.timeout(STEP_SECONDS):
                return await asyncio.wrap_future(outcome)
        except TimeoutError:
            raise AuthorityFailed("the authority did not finish in time") from None


def checked(key: bytes, chain: str, names: tuple[str, ...]) -> Issued:
    """A certificate that clients would refuse must not replace one that works."""
    leaf = x509.load_pem_x509_certificates(chain.encode())[0]
    if leaf.public_key() != serialization.load_pem_private_key(key, None).public_key():
        raise AuthorityFailed("the authority sent a certificate for another key")
    covered = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    if missing := set(names) - {str(each.value).lower() for each in covered}:
        raise AuthorityFailed(f"the authority sent a certificate without {min(missing)}")
    starts = leaf.not_valid_before_utc.timestamp()
    expires = leaf.not_valid_after_utc.timestamp()
    if expires <= time.time():
        raise AuthorityFailed("the new certificate has expired; is this machine's clock right?")
    return Issued(key.decode() + chain, starts, expires)


def _over_http(authorization: messages.Authorization) -> messages.ChallengeBody:
    for challenge in authorization.challenges:
        if isinstance(challenge.chall, challenges.HTTP01):
            return challenge
    raise AuthorityFailed(f"the authority offers no HTTP-01 for {authorization.identifier.value}")


def _seconds(retry_after: str) -> float:
    try:
        if retry_after.isdecimal():
            return min(int(retry_after), MAX_RETRY_AFTER)
        left = parsedate_to_datetime(retry_after) - datetime.now(UTC)
    except (ValueError, TypeError):
        return 0
    return min(left.total_seconds(), MAX_RETRY_AFTER)


def _cause(error: Exception) -> str:
    match error:
        case AuthorityFailed():
            return str(error)
        case errors.ValidationError():
            failed = error.failed_authzrs[0].body
            problem = next(each.error for each in failed.challenges if each.error)
            return f"{failed.identifier.value} was not proved ({problem.code}): {problem.detail}"
        case errors.IssuanceError():
            return _cause(error.error)
        case messages.Error():
            return f"the authority refused ({error.code or error.typ}): {error.detail}"
        case errors.TimeoutError() | requests.Timeout():
            return "the authority did not answer in time"
        case requests.exceptions.SSLError():
            return "TLS to the authority failed; see certificates.ca_file"
        case requests.ConnectionError():
            reason = re.search(r"\[Errno -?\d+\] ([\w ]+)", str(error))
            return f"the authority cannot be reached: {reason[1] if reason else 'it hung up'}"
        case _:
            return f"directory_url does not answer as ACME should ({type(error).__name__}: {error})"
