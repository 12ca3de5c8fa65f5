"""Confirmed publishing, and replaying bursts with it."""

from headrace.core.errors import PublishError, PublishRefused, PublishReturned, PublishUnknown
from headrace.publisher.publisher import Publisher

__all__ = ["PublishError", "PublishRefused", "PublishReturned", "PublishUnknown", "Publisher"]
