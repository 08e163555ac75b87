"""The URLs that the orchestrator hands out, and the base paths that it accepts."""

from yarl import URL

from ce_gateway.addresses.template import ProxyTemplate
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.livepeer.session import ChannelRecord, Session
from ce_gateway.settings.core import API_BASE, OrchestratorSettings


class Urls:
    def __init__(self, settings: OrchestratorSettings, listening: str, has_root_apps: bool) -> None:
        def based(url: str) -> str:
            return url.removesuffix(API_BASE) + API_BASE if has_root_apps else url

        self.has_root_apps = has_root_apps
        self.public = based(settings.service_url or listening)
        self.internal = based(settings.runner_service_url or self.public)
        #: If not empty, the only hosts on which the API answers.
        api = settings.api_origin_url
        self.api_host = [url.split("/")[2] for url in (api, self.internal)] if api else []
        template = settings.proxy_url_template
        self.template = ProxyTemplate(template) if template else None
        paths = {
            URL(url, encoded=True).raw_path.rstrip("/") for url in (self.public, self.internal)
        }
        self.bases = sorted(paths | ({API_BASE} if has_root_apps else set()), key=len, reverse=True)

    def runner(self, runner: Runner) -> str:
        if runner.mode == PERSISTENT:
            return f"{self.public}/apps/{runner.id}/session"
        return self.proxy(runner.id) if runner.spec.proxy else f"{self.public}/apps/{runner.id}/app"

    def proxy(self, proxy_id: str) -> str:
        return self.template.url(proxy_id) if self.template else f"{self.public}/run/{proxy_id}"

    def reservation(self, session: Session) -> dict[str, str]:
        control = f"{self.public}/apps/{session.runner.id}/session/{session.id}"
        proxy_id = session.record.app_proxy
        app_url = self.proxy(proxy_id) if proxy_id else f"{control}/app"
        return {"session_id": session.id, "app_url": app_url, "control_url": control}

    def session_headers(self, session: Session) -> str:
        runner_id = session.runner.id
        return (
            f"Livepeer-Runner-Route: {runner_id}\r\nLivepeer-Session-Id: {session.id}\r\n"
            f"Livepeer-Session-Token: {session.record.token}\r\n"
            f"Livepeer-Session-Control: {self.internal}/runner/{runner_id}/session/{session.id}\r\n"
        )

    def channel(self, name: str, record: ChannelRecord) -> dict[str, str]:
        return {
            "name": name,
            "channel_name": record.channel_name,
            "url": f"{self.public}/ai/trickle/{record.channel_name}",
            "internal_url": f"{self.internal}/ai/trickle/{record.channel_name}",
            "mime_type": record.mime_type,
        }

    def o2r(self, channel_name: str) -> dict[str, str]:
        return {
            "name": "o2r",
            "channel_name": channel_name,
            "url": f"{self.internal}/ai/trickle/{channel_name}",
            "mime_type": "application/json",
        }
