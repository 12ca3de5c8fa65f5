"""Broker users who are not administrators."""

import re
import uuid

from yarl import URL

from tests.support.pages import blocks


def documented_permissions(queue="orders"):
    """The least permissions that the manual gives, as arguments for `User`."""
    [command] = [each for each in blocks("guides/brokers.md", "console") if "set_permissions" in each]
    patterns = re.findall(r"'(.+)'", command.replace("orders", queue))
    return dict(zip(("configure", "write", "read"), patterns, strict=True))


class User:
    """A user of one virtual host. Each permission is a pattern, and `tags` may be "management"."""

    def __init__(self, vhost, configure=".*", write=".*", read=".*", tags=""):
        self.name = f"user-{uuid.uuid4().hex[:12]}"
        self._vhost = vhost
        self._tags = tags
        self.set_password("first-secret")
        self.url = str(URL(vhost.url).with_user(self.name).with_password("first-secret"))
        permissions = {"configure": configure, "write": write, "read": read}
        vhost.api(f"permissions/{{vhost}}/{self.name}", "PUT", permissions)

    def set_password(self, password):
        self._vhost.api(f"users/{self.name}", "PUT", {"password": password, "tags": self._tags})

    def config(self, **sections):
        return self._vhost.config(**sections | {"broker": {"url": self.url} | sections.get("broker", {})})

    def env(self):
        return self._vhost.env(HEADRACE_BROKER__URL=self.url)
