"""A model arrives as it was sent, or the publish raises."""

import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    computed_field,
    field_serializer,
    field_validator,
)
from pydantic.alias_generators import to_camel

from headrace.core.bodies import decode_body, encode_body

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Aliased(BaseModel):
    credit: int = Field(0, serialization_alias="creditCents")


class ReadAlias(BaseModel):
    credit: int = Field(validation_alias="creditCents")


class Login(BaseModel):
    token: SecretStr


class Revealed(Login):
    @field_serializer("token", when_used="json")
    def reveal(self, token):
        return token.get_secret_value()


class Excluded(BaseModel):
    credit: int = Field(0, exclude=True)


class Scaled(BaseModel):
    credit: int

    @field_validator("credit")
    @classmethod
    def to_cents(cls, value):
        return value * 100


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    weeks: int


class Home(BaseModel):
    pet: Cat | Dog


class Measure(BaseModel):
    value: float | None


class Loose(BaseModel):
    data: dict[str, Any]


class Sound(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, ser_json_inf_nan="strings", extra="allow")
    unit_price: Decimal
    placed_at: datetime
    tags: set[str]
    by_id: dict[UUID, tuple[int, float]]
    _cache: int = PrivateAttr(0)

    @computed_field
    def doubled(self) -> Decimal:
        return 2 * self.unit_price


@dataclass
class Holder:
    inner: Aliased


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (Aliased(credit=700), "Aliased.credit would arrive with another value"),
        (ReadAlias(creditCents=700), r"could not read this ReadAlias .*creditCents: Field required"),
        (Login(token="t0ken"), "Login.token is a secret"),
        (Excluded(credit=700), "Excluded.credit"),
        (Scaled(credit=7), "Scaled.credit"),
        (Home(pet=Dog(name="a")), "Home.pet would arrive as a Cat"),
        (Home(pet=Kitten(name="a", weeks=700)), "Home.pet.weeks would not arrive"),
        (Measure(value=math.inf), "Measure.value"),
        (Holder(Aliased(credit=700)), "Holder.inner.credit"),
        ({"all": [1, Aliased(credit=700)]}, "Aliased.credit"),
        ({"token": SecretStr("t0ken")}, "asterisks"),
        (Loose(data={"token": SecretStr("t0ken")}), "Loose.data.token is a secret"),
        (Loose(data={"inner": Aliased(credit=700)}), "Aliased.credit"),
    ],
)
def test_what_would_arrive_changed_is_refused_by_field_and_never_by_value(body, complaint):
    with pytest.raises(ValueError, match=complaint) as raised:
        encode_body(body)
    assert "700" not in str(raised.value) and "t0ken" not in str(raised.value)


def test_a_model_that_reads_what_it_writes_is_sent_by_alias():
    sound = Sound(
        unitPrice="1.10", placedAt=NOON, tags={"a", "b"}, byId={UUID(int=1): (1, math.nan)}, more=NOON
    )
    sound._cache = 5
    assert json.loads(encode_body(sound)[0])["unitPrice"] == "1.10"
    assert encode_body(Revealed(token="t0ken"))[0] == b'{"token":"t0ken"}'
    assert encode_body([Aliased(), Excluded()])[0] == b'[{"creditCents":0},{}]'


def test_a_field_of_any_type_may_turn_into_plain_json():
    data = {"at": NOON, "pair": (1, 2), "pet": Cat(name="a"), "numbered": {1: UUID(int=0)}}
    assert json.loads(encode_body(Loose(data=data))[0])["data"]["pair"] == [1, 2]


@pytest.mark.parametrize("value", [None, 1.5, {"a": ["é"]}, "é", b"\xff"])
def test_a_reply_is_decoded_as_it_was_encoded(value):
    assert decode_body(*encode_body(value)) == value


def test_a_reply_that_is_not_what_it_claims_stays_bytes():
    assert decode_body(b"{", "application/json") == b"{" and decode_body(b"1", None) == b"1"
    assert decode_body(b"1", "Application/JSON; charset=utf-8") == 1
