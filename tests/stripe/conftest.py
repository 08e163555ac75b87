import pytest
import stripe

from ce_gateway.testing import serving
from tests.stripe.fake import TEST_KEY, FakeStripe
from tests.stripe.seller import HOOK_SECRET, Seller, new_key
from tests.support.books import settled_books
from tests.support.valkey import valkey  # noqa: F401

stripe.enable_telemetry = False


@pytest.fixture
def key():
    return new_key()


@pytest.fixture
async def fake(stack):
    fake = FakeStripe()
    fake.url = await stack.enter_async_context(serving(fake.application))
    return fake


@pytest.fixture
def sections(app, fake, tmp_path):
    """A dollar a call. Keywords are `[stripe]`'s, and `mode="dev"` leaves the fake out."""

    def sections(secret_key=TEST_KEY, webhook_secret=HOOK_SECRET, **settings):
        if "mode" not in settings:
            settings = {"api_url": fake.url} | settings
            for name, secret in (("secret_key", secret_key), ("webhook_secret", webhook_secret)):
                if secret is not None:
                    (tmp_path / name).write_text(secret)
                    settings[f"{name}_file"] = str(tmp_path / name)
        return {
            "sidecar": {"app": app.url, "price": "1", "unit": "fixed"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "customers": {},
            "stripe": settings,
        }

    return sections


@pytest.fixture
def selling(start, stack, http, fake, sections, store_sections):
    """On Valkey, a second one is a replica of the first. Its books are audited at the end."""

    async def selling(more=(), **settings):
        gateway = await start(sections(**settings) | store_sections | dict(more))
        stack.push_async_callback(settled_books, gateway)
        return Seller(http, gateway.urls, gateway.config.core.data_dir, fake, gateway)

    return selling


@pytest.fixture
async def seller(selling):
    return await selling()
