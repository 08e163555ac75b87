"""The `[notify]` section."""

import re
from typing import Self

from pydantic import SecretStr, model_validator

from ce_gateway.settings import Interval, Section, written

MAX_URLS = 10
#: A "#" within a URL names a chat's channel.
_COMMENT = re.compile(r"(^|\s)#.*")


class NotifySettings(Section):
    """Tells you when something breaks, and when it is mended."""

    urls: SecretStr | None = None
    """Required: up to ten of Apprise's URLs, one to a line, where `#` starts a comment. They hold
    tokens, so errors and logs name each only by its number. Each has its own thread and a queue of
    20 notices, which a restart empties."""
    delay: Interval = written("30s")
    """How long a trouble must last to be told, and be gone to count as mended. One that is back
    within an hour must then be gone four times as long, up to an hour."""
    spacing: Interval = written("1m")
    """The least time between notices. Each has all the news since the last: it names five troubles
    and five mendings, and counts the rest, of up to 5,000. A send that fails is made eight times in
    all, over 32 times this, and then logged as lost."""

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
