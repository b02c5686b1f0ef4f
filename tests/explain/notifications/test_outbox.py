"""Grouping and rate, under a clock of the test's own."""

import random

import msgspec
import pytest

from obsray.explain.notifications.outbox import BURST, GATHER, INTERVAL, REMIND, Outbox, Trouble


def failure(number, key="load"):
    return Trouble(key, f"job{number}", "error", f"{key} failed", f"cause of {key}", script=key)


def finding(case, key="leak"):
    return Trouble(key, case, "warning", key, f"cause of {key}", lasts=True)


def send(outbox, now, last=False):
    if message := outbox.next_message(now, last):
        outbox.delivered(message, now)
    return message


@pytest.mark.parametrize("pause", [0, 0.5, 20])
def test_a_hundred_equal_failures_are_one_message_and_all_are_counted_later(pause):
    outbox, sent = Outbox(), []
    for number in range(100):
        outbox.add(failure(number), number * pause)
        sent.append(send(outbox, number * pause))
    sent += [send(outbox, 100 * pause + GATHER), send(outbox, 100 * pause + GATHER, last=True)]
    (message,) = filter(None, sent)
    reminder = send(outbox, 2 * REMIND)
    assert message.covers["load"][0] + (reminder.covers["load"][0] if reminder else 0) == 100
    assert send(outbox, 4 * REMIND) is None


def test_a_problem_clears_with_its_last_case_and_is_news_when_it_returns():
    outbox = Outbox()
    outbox.add(finding("a"), 0)
    outbox.add(finding("b"), 1)
    assert "2 times" in send(outbox, 10).body
    outbox.end("a", "Cleared.", 11)
    assert send(outbox, 20) is None
    outbox.end("b", "Cleared.", 21)
    on_its_way = outbox.next_message(30)
    assert (on_its_way.title, on_its_way.severity) == ("Cleared: leak", "info")
    outbox.add(finding("c"), 30)
    outbox.delivered(on_its_way, 31)
    assert send(outbox, 40).title == "leak"
    outbox.cluster_ends(41)
    assert send(outbox, 41, last=True).title == "Ended: leak"


def test_what_was_over_before_it_was_told_is_one_message_with_its_cause():
    outbox = Outbox()
    outbox.add(failure(1), 0)
    outbox.succeeded("load", "Cleared. It has succeeded.", 1)
    assert send(outbox, 10).body == "cause of load\nCleared. It has succeeded."
    assert outbox.problems == {}


@pytest.mark.parametrize("seed", range(20))
def test_through_outages_and_restarts_every_case_is_told_once_within_the_rate(seed):
    chance, outbox, added, told, times = random.Random(seed), Outbox(), 0, 0, []
    for now in [*range(1000), *range(10_000, 12_000, 10)]:
        if now < 1000 and chance.random() < 0.3:
            added += 1
            outbox.add(failure(added, f"script{chance.randrange(30)}"), now)
        if chance.random() < 0.1:
            outbox.succeeded(f"script{chance.randrange(30)}", "Cleared.", now)
        if chance.random() < 0.02:
            outbox = msgspec.json.decode(msgspec.json.encode(outbox), type=Outbox)
        if message := outbox.next_message(now):
            if chance.random() < 0.4:
                outbox.failed(now)
            else:
                outbox.delivered(message, now)
                told += sum(count for count, _ in message.covers.values())
                times.append(now)
    assert told == added
    for first, start in enumerate(times):
        assert all(count <= BURST + (end - start) / INTERVAL for count, end in enumerate(times[first:], 1))


def test_the_saved_form_of_format_1_opens():
    saved = """{"problems": {"k": {"latest": {"key": "k", "case": "j", "severity": "error", "title": "T", "text": "x"},
        "news_at": 1.0, "cases": ["j"], "untold": 1}}, "spent_until": 0.0, "failures": 1, "retry_at": 2.0}"""
    assert msgspec.json.decode(saved, type=Outbox).next_message(10).title == "T"
