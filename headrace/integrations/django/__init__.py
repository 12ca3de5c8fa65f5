"""The Django app, which gives `manage.py headrace`, and publishing when a transaction commits."""

from headrace.integrations.django.publishing import publish_on_commit

__all__ = ["publish_on_commit"]
