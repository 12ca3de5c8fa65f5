"""Confirmed publishing, from async and from synchronous code, with delays and requests."""

from headrace.core.errors import (
    PublishError,
    PublishRefused,
    PublishReturned,
    PublishUnknown,
    RequestFailed,
    RequestTimeout,
)
from headrace.publisher.publisher import Publisher
from headrace.publisher.sync import SyncPublisher

__all__ = [
    "PublishError",
    "PublishRefused",
    "PublishReturned",
    "PublishUnknown",
    "Publisher",
    "RequestFailed",
    "RequestTimeout",
    "SyncPublisher",
]
