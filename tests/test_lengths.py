"""The guess of an answer's length, and its correction from traffic."""

import json
import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.lengths import fit, prompts, scores
from headway.scheduler.length_features import read_features
from headway.scheduler.lengths import LengthModel, guess_log_tokens, shipped_weights

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 9000}}
PASTED = "The council met on Tuesday, and its members spoke for hours. " * 2000


def tokens(content, **how):
    return math.exp(guess_log_tokens(json.dumps(content, **how).encode(), 100, 1))


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("Is Paris in France? Answer yes or no.", "Write an essay on the history of Paris."),
        ("Thanks!", "How do I install Python, step by step?"),
        ("¿Cuántos días tiene un año?", "Escribe un cuento sobre un dragón."),
        ("Сколько дней в году?", "Напиши подробный рассказ про дракона."),
        ("谢谢", "请写一篇关于龙的故事"),
        ("Describe Rome in one sentence.", "Describe Rome in 1,000 words."),
        (f"{PASTED}Sum it up in 20 words.", f"{PASTED}Sum it up in five paragraphs."),
        (f"In ten words:\n{PASTED}", f"In 900 words:\n{PASTED}"),
    ],
    ids=range(8),
)
def test_a_short_answer_is_ranked_before_a_long_one(short, long):
    assert 2 * tokens(short) < tokens(long)


def test_the_length_of_what_is_given_is_not_taken_for_the_answers():
    assert read_features(b'"Shorten this 900 word essay to 50 words"', 50, 1).asked_tokens == 72
    assert read_features(b'"Give a title to this 900 word essay"', 50, 1).asked_tokens is None


@pytest.mark.parametrize(
    "text", ["Why is the sky blue?\nBe brief.", "Объясни подробно", "如何做饭"]
)
def test_the_form_of_the_json_makes_no_difference(text):
    part = {"type": "text", "text": text}
    plain = tokens(text, ensure_ascii=False)
    for content in (text, [text], [part], [part, IMAGE], [IMAGE, part]):
        assert tokens(content) == plain
        assert tokens(content, ensure_ascii=False, separators=(",", ":")) == plain


def test_the_middle_of_a_long_message_is_not_read():
    assert tokens(f"{PASTED}in 9 words{PASTED}") == tokens(f"{PASTED}and so forth{PASTED}")


@given(
    st.binary() | st.text().map(lambda text: json.dumps([text * 300]).encode()[:-3]),
    st.integers(0, 2**40),
    st.integers(0, 10**6),
)
def test_any_bytes_get_a_plausible_guess(message, prompt_bytes, turns):
    assert 0 < guess_log_tokens(message, prompt_bytes, turns) < math.log(20_000)


def test_a_new_model_takes_the_guess_as_it_is():
    assert LengthModel().expect(math.log(70), 5000) == pytest.approx(70)


def test_the_scale_and_offset_of_guesses_are_learned():
    model, chance = LengthModel(), Random(0)
    for _ in range(1000):
        guess = chance.uniform(3, 7)
        model.learn(guess, chance.randrange(10, 5000), round(math.exp(4 + guess / 2)))
    for guess in (3, 7):
        assert model.expect(guess, 100) == pytest.approx(math.exp(4 + guess / 2), rel=0.05)


def test_with_no_text_the_input_length_is_followed_through_a_change():
    model, chance = LengthModel(), Random(0)
    for answer in (lambda size: size // 2, lambda size: 400_000 // size):
        for _ in range(1500):
            size = chance.randrange(100, 4000)
            model.learn(None, size, answer(size))
        for size in (200, 3000):
            assert model.expect(None, size) == pytest.approx(answer(size), rel=0.15)


@pytest.mark.parametrize("outlier", [0, 10**8])
def test_an_outlier_moves_little(outlier):
    model = LengthModel()
    for _ in range(500):
        model.learn(5.0, 100, 300)
    model.learn(5.0, 100, outlier)
    assert model.expect(5.0, 100) == pytest.approx(300, rel=0.02)


def test_the_shipped_weights_come_from_the_fit_and_serve_prompts_left_out(data):
    training, held = prompts.training(data), prompts.held_out(data)
    assert not {p.messages[0] for p in held} & {p.messages[0] for p in training}
    assert "dolly" not in {p.source for p in training}
    fitted, shipped = fit.fit(training), shipped_weights()
    assert fitted.amounts == pytest.approx(shipped.amounts, abs=0.002)
    assert scores.queueing(held)[1] > scores.TARGET_GAIN
