"""What real services answer, replayed from their published errors and source."""

import json
import re
import shlex

import numpy as np
import pytest

from annotators import AnnotateSettings, count_calls
from data_cards import PrefkitError, encode_video, open_dataset, write_dataset


def labels(pairs):
    return [pair.label for pair in pairs]


def ollama(server, context, image_tokens=256):
    """Each part is a message. The last ones that fit are kept, at 768 tokens an image, and usage counts those."""

    def answer(call):
        parts = call.body["messages"][0]["content"]

        def tokens(parts, image):
            return sum(len(part["text"]) // 3 if "text" in part else image for part in parts)

        kept = next(parts[n:] for n in range(len(parts)) if tokens(parts[n:], 768) <= context)
        call.whole, call.room = kept == parts, context - tokens(parts, 768)
        status, body, headers = server.completion(server.sees(call) if call.whole else "Choice: B")
        usage = {"prompt_tokens": tokens(kept, image_tokens)}
        return status, body | {"system_fingerprint": "fp_ollama", "usage": usage}, headers

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"frames": 8}, {"reasons_only": True}])
def test_the_default_request_reaches_ollamas_model_whole(data, server, ask, flags):
    server.answer = ollama(server, 4096)
    assert labels(ask(data, **flags)) == labels(data.pairs())
    assert len(server.calls) == (6 if "reasons_only" in flags else 12)
    assert all(call.whole and call.room >= call.body["max_tokens"] for call in server.calls)


def test_large_frames_need_no_further_call_by_default(write, server, ask, tmp_path):
    small = write(1)
    film = encode_video(np.zeros((7, 528, 528, 3), np.uint8))
    episodes = small.episodes()[:2]
    videos = {episode.episode_id: film for episode in episodes}
    server.answer = ollama(server, 4096)
    ask(write_dataset(tmp_path / "large", {"train": episodes}, small.pairs(), videos=videos))
    assert [(call.whole, call.images[0].size) for call in server.calls] == [(True, (1032, 1032))] * 2


@pytest.mark.parametrize("image_tokens", [64, 256, 768])
def test_no_answer_to_a_cut_request_is_stored_and_the_context_that_is_named_holds_it(data, server, ask, image_tokens):
    server.answer = ollama(server, 4096, image_tokens)
    with pytest.raises(PrefkitError, match="OLLAMA_CONTEXT_LENGTH") as refusal:
        ask(data, grid=False)
    assert not list(data.root.glob("journals/*"))
    context = int(re.search(r"OLLAMA_CONTEXT_LENGTH=(\d+)", str(refusal.value))[1])
    server.answer, server.calls = ollama(server, context, image_tokens), []
    assert (labels(ask(data, grid=False)), len(server.calls)) == (labels(data.pairs()), 13)


def test_a_long_prompt_that_is_cut_is_noticed_too(data, server, ask, tmp_path):
    (prompt := tmp_path / "long.txt").write_text("Mind the cup. " * 700 + "{clip_a} or {clip_b}?")
    server.answer = ollama(server, 4096)
    with pytest.raises(PrefkitError, match="OLLAMA_CONTEXT_LENGTH"):
        ask(data, prompt=prompt)


def test_claude_is_asked_without_a_temperature(data, server, ask):
    refusal = server.error(400, "`temperature` is deprecated for this model.", code="invalid_request_error")
    server.answer = lambda call: refusal if "temperature" in call.body else server.sees(call)
    assert (labels(ask(data, concurrency=1)), len(server.calls)) == (labels(data.pairs()), 13)


def gemini(**fields):
    return 200, {"object": "chat.completion", "model": "gemini", "usage": {"prompt_tokens": 600}, **fields}, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal",
    [
        lambda s: s.error(400, "Your input image may contain content...", code="content_policy_violation"),
        lambda s: s.error(400, "The response was filtered", param="prompt", code="content_filter"),
        lambda s: s.error(403, 'This model requires moderation. Your input was flagged for "violence"', code=403),
        lambda s: gemini(choices=[{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]),
        lambda s: gemini(choices=[{"index": 0, "message": None}]),
        lambda s: gemini(choices=[]),
        lambda s: s.completion(None, "SAFETY"),
    ],
)
def test_refused_pairs_do_not_stop_the_rest(data, server, ask, refusal):
    server.answer = lambda call: refusal(server) if call.number <= 4 else server.sees(call)
    assert (len(ask(data, concurrency=1)), len(server.calls)) == (4, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "thinking",
    [
        lambda s: s.completion("", "length", reasoning="Let me look"),
        lambda s: s.completion(None),
        lambda s: s.completion("<think>Clip A shows", "length"),
        lambda s: gemini(choices=[{"index": 0, "finish_reason": "length"}]),
        lambda s: s.error(
            400, "max_tokens or model output limit was reached. Please try again with higher max_tokens."
        ),
    ],
)
@pytest.mark.parametrize("answered", [0, 1])
def test_a_thinking_model_is_stopped_early_and_the_fix_works(write, server, command, thinking, answered):
    data = write(23)
    words = ["annotate", data.root, "--name", "seen", "--teacher", "vlm", "--model", "m", "--endpoint", server.url]
    server.answer = lambda call: (
        thinking(server) if call.body["max_tokens"] < 2000 and call.number > answered else server.sees(call)
    )
    said = command("pref-gen", *words, fails=True)
    assert "thinks" in said and len(server.calls) <= 7
    command("pref-gen", *words, *shlex.split(re.search("Add (--max-tokens .*?),", said)[1]))
    assert labels(open_dataset(data.root).pairs("train", "seen")) == labels(data.pairs())


def test_a_run_that_has_only_empty_replies_does_not_block_the_next(data, server, ask):
    server.answer = lambda call: server.sees(call) if call.body["max_tokens"] > 256 else server.completion("", "length")
    with pytest.raises(PrefkitError):
        ask(data)
    assert labels(ask(data, max_tokens=2000)) == labels(data.pairs())


def test_a_model_whose_replies_are_never_read_is_stopped(write, server, ask):
    server.answer = lambda call: "I see two grey squares."
    with pytest.raises(PrefkitError, match="grey squares"):
        ask(write(23), concurrency=1)
    assert len(server.calls) == 16


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (401, {"message": "Incorrect API key provided", "code": "invalid_api_key"}, "PREFKIT_API_KEY"),
        (400, [{"error": {"message": "API key not valid.", "status": "INVALID_ARGUMENT"}}], "PREFKIT_API_KEY"),
        (402, {"message": "This request requires more credits, or fewer max_tokens.", "code": 402}, "out of credit"),
        (400, {"message": "Your credit balance is too low to access the Anthropic API."}, "out of credit"),
        (429, {"message": "You exceeded your current quota", "code": "insufficient_quota"}, "out of credit"),
        (400, {"message": "max_tokens is too large: 9000.", "param": "max_tokens"}, "--max-tokens"),
        (400, {"message": "This model's maximum context length is 2048 tokens."}, "token limit"),
        (400, {"message": "The input token count (9) exceeds the maximum number of tokens allowed"}, "token limit"),
        (400, {"message": "the request exceeds the available context size"}, "token limit"),
        (429, {"message": "Request too large for gpt-4o on tokens per min (TPM)"}, "token limit"),
        (500, {"message": "image input is not supported"}, "takes images"),
    ],
)
def test_each_lasting_failure_is_tried_once_and_has_its_own_cause(data, server, ask, status, error, cause):
    server.answer = lambda call: (status, error if isinstance(error, list) else {"error": error}, {})
    with pytest.raises(PrefkitError, match=cause) as refusal:
        ask(data, concurrency=1)
    assert len(server.calls) == 1 and ("--grid" in str(refusal.value)) == (cause == "takes images")


def first_release_journal(data, model, revision, **more):
    """An unfinished default run of release 0.1.0, which had answered the first pair with a tie."""
    prompt = (
        "Two clips show attempts at the task {instruction}. The frames of each clip are in time order.\n"
        "Clip A: {clip_a}\nClip B: {clip_b}\nWhich clip does the task better? Reply with two lines.\n"
        'The first is "Choice: " and then A, B or tie.\n'
        'The second is "Reason: " and then one sentence on what the better attempt does, without naming a clip.\n'
    )
    setup = {"model": model, "endpoint": True, "reasons_only": False, "prompt": prompt, "frames": 4, **more}
    setup |= {"frame_size": 512, "grid": False, "max_tokens": 256}
    tie = {"pair_id": data.pairs()[0].pair_id, "choice": "tie", "reply": "tie", "revision": revision}
    lines = [{"format_version": 1, "journal": "0", "teacher": "vlm", "overwrite": False, "setup": setup}]
    lines += [tie | {"asked": asked} for asked in ("a first", "b first")]
    (data.root / "journals").mkdir(exist_ok=True)
    (data.root / "journals/seen.teacher.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize(("model", "stored"), [("seer", "seer"), ("/opt/seer", "seer"), ("a/b/seer", "a/b/seer")])
def test_a_first_release_run_goes_on_with_the_request_that_it_began(data, server, ask, model, stored):
    first_release_journal(data, stored, "seer fp_1")
    with pytest.raises(PrefkitError, match=r"2 answers .*--no-grid"):
        ask(data, model=model)
    assert labels(ask(data, model=model, grid=False)) == [0.5, *labels(data.pairs())[1:]]
    assert [len(call.images) for call in server.calls] == [8] * 10


def test_its_answers_that_ollama_may_have_given_blind_are_asked_for_again(data, server, ask):
    first_release_journal(data, "seer", "seer fp_ollama")
    server.answer = ollama(server, 8192)
    settings = AnnotateSettings(teacher="vlm", model="seer", endpoint=server.url, grid=False)
    assert count_calls(data, "seen", settings).calls == 12
    assert labels(ask(data, grid=False)) == labels(data.pairs())


def test_leaving_out_the_camera_is_another_request(data, ask):
    first_release_journal(data, "seer", "seer fp_1", camera="top")
    with pytest.raises(PrefkitError, match="--camera top"):
        ask(data, grid=False)
