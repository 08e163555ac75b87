"""The `[notify]` section."""

import re
from typing import Self

from pydantic import SecretStr, model_validator

from ce_gateway.settings import Interval, Section, written

MAX_URLS = 10
#: A "#" within a URL names a chat's channel.
_COMMENT = re.compile(r"(^|\s)#.*")


class NotifySettings(Section):
    urls: SecretStr | None = None
    delay: Interval = written("30s")
    spacing: Interval = written("1m")

    @property
    def url_list(self) -> list[str]:
        lines = self.urls.get_secret_value().splitlines() if self.urls else []
        return list(dict.fromkeys(filter(None, (_COMMENT.sub("", x).strip() for x in lines))))

    @model_validator(mode="after")
    def _has_urls(self) -> Self:
        if not 1 <= len(self.url_list) <= MAX_URLS:
            raise ValueError(f"urls_file must name a file of 1 to {MAX_URLS} URLs, one to a line")
        for number, url in enumerate(self.url_list, 1):
            if re.search(r"\s|[,;]\w+://", url):
                raise ValueError(
                    f"urls_file: give URL {number} a line of its own, and write a space as %20"
                )
        return self
