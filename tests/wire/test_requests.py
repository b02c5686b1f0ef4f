from types import SimpleNamespace

from obsray.wire.messages.base import Done
from obsray.wire.messages.control import Flag
from obsray.wire.requests import Requests, insist


def test_answers_find_their_requests_in_any_order_and_count_once():
    sent, answers = [], []
    requests = Requests(sent.append)
    first, second = (requests.ask(Done(), lambda it, name=name: answers.append((name, it))) for name in "ab")
    for number, answer in ((second, Flag(True)), (first, Flag(False)), (second, Flag(False)), (0, Done())):
        requests.answered(number, answer)
    assert answers == [("b", Flag(True)), ("a", Flag(False))]
    assert [ask.number for ask in sent] == [first, second]


def test_only_what_is_unanswered_and_not_forgotten_is_sent_again_or_failed():
    sent, answers = [], []
    requests = Requests(sent.append)
    numbers = [requests.ask(Done(), answers.append, asker) for asker in (None, "gone", "gone", "here")]
    requests.answered(numbers[1], Flag(True))
    requests.forget("gone")
    requests.send_again()
    requests.fail_all()
    assert [ask.number for ask in sent[4:]] == [numbers[0], numbers[3]]
    assert answers == [Flag(True), None, None]


def test_insisting_goes_on_until_an_answer_a_death_or_the_end_of_the_need():
    def outcome(replies, needed=True):
        peer, answers = SimpleNamespace(ask=lambda _, on_answer: on_answer(replies.pop(0))), []
        insist(
            lambda: peer if replies else None, lambda _, then: then(), Done(), answers.append, lambda: needed
        )
        return answers

    assert outcome([None, None, Flag(True)]) == [Flag(True)]
    assert outcome([None]) == [None]
    assert outcome([None, Flag(True)], needed=False) == []
