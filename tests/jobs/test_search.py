"""Searching jobs by id and by text."""

import pytest

from headrace import ConfigError, jobs


def test_a_search_finds_an_id_or_a_literal_text_in_any_case(db):
    plain = jobs.enqueue(db, "q", {"customer": "Ada"}, key="report-7")
    odd = jobs.enqueue(db, "other", {"note": "50%_off 'now'"})

    def found(search, **which):
        return [job.id for job in jobs.list_jobs(db, search=search, **which)]

    assert found("aDA") == found("REPORT-7") == found(f" {plain} ") == found(plain[-12:]) == [plain]
    assert found("%") == found("'now'") == [odd]
    assert found("A_a") == found("ada", queue="other") == found("ada", state="failed") == []
    assert found("") == [odd, plain]
    with pytest.raises(ConfigError, match="printable"):
        found("a\0")
