"""A ``transformers`` model in this process."""

import functools
import hashlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from annotators.questions import file_checksum
from annotators.teachers.vlm.chat import Chat, Message, Reply
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.hub_client import explained, say_cached_model

_CONFIG = "config.json"
_OTHERWISE = "If the model runs on a server, add --endpoint with its address."


class LocalChat(Chat):
    """``model`` is a folder, or ``user/name`` on the Hub with an optional ``@revision``. The first call loads it."""

    def __init__(self, model: str, device: str, max_tokens: int) -> None:
        self._name, self._device, self._max_tokens = model, device, max_tokens
        folder = Path(model).expanduser()
        if (folder / _CONFIG).is_file():
            files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
            listing = "".join(f"{path.name} {file_checksum(path)}\n" for path in files)
            self.revision = f"sha256:{hashlib.sha256(listing.encode()).hexdigest()[:40]}"
            self._source = {"pretrained_model_name_or_path": str(folder)}
        elif model.startswith(("/", "~", ".")):
            raise PrefkitError(f"{model} is not the folder of a transformers model: it has no {_CONFIG}. {_OTHERWISE}")
        else:
            repo, _, revision = model.partition("@")
            self.revision = _commit(repo, revision or None)
            self._source = {"pretrained_model_name_or_path": repo, "revision": self.revision}

    def reply(self, message: Message) -> Reply:
        processor, model = self._loaded
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
            for part in message
        ]
        try:
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            ).to(model.device, model.dtype)
            length = inputs["input_ids"].shape[1]
            if length > (context := getattr(model.config.get_text_config(), "max_position_embeddings", length)):
                raise ValueError(f"the message has {length:,} tokens, and its context holds {context:,}")
            (tokens,) = model.generate(**inputs, do_sample=False, max_new_tokens=self._max_tokens)
        except (RuntimeError, ValueError, IndexError) as error:
            raise PrefkitError(
                f"The model {self._name} failed: {brief(error)}\nIf it ran out of memory or context, add --grid."
            ) from error
        new = tokens if model.config.is_encoder_decoder else tokens[length:]
        return Reply(processor.decode(new, skip_special_tokens=True), len(new) >= self._max_tokens, self.revision)

    def stop(self) -> None:
        """No call of a local model waits for another try."""

    def close(self) -> None:
        vars(self).pop("_loaded", None)

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        gpu = self._device != "cpu" and torch.cuda.is_available()
        if self._device == "cuda" and not gpu:
            raise PrefkitError("--device cuda is not available: PyTorch can use no GPU here. Use --device cpu.")
        # Where the processor has to emulate bfloat16, float32 is several times faster.
        dtype = "auto" if gpu else torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
        source = {**self._source, "trust_remote_code": False}
        try:
            processor = _processor(source)  # Before the weights are downloaded.
            if not (hasattr(processor, "image_processor") and processor.chat_template):
                raise ValueError("it has no image processor or no chat template. Choose an Instruct vision model.")
            with torch.random.fork_rng(devices=[]):
                model = transformers.AutoModelForImageTextToText.from_pretrained(**source, dtype=dtype)
            model.to("cuda" if gpu else "cpu")
        except Exception as error:  # The Hub client and transformers raise many unrelated types.
            fix = "Install it with: pip install torchvision" if "torchvision" in str(error).lower() else _OTHERWISE
            raise PrefkitError(
                f"Cannot load {self._name} as a model of images and text: {brief(error)}\n{fix}"
            ) from None
        # Splitting would enlarge each small frame, and cut it into as many as 17 images.
        if getattr(processor.image_processor, "do_image_splitting", False):
            processor.image_processor.do_image_splitting = False
        return processor, model


def _processor(source: dict[str, Any]) -> Any:
    """The model's processor. Its video part may need torchvision, and is then left out, as no video is sent."""
    import transformers

    try:
        return transformers.AutoProcessor.from_pretrained(**source)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
    whole = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(**source))]
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    for_images: Any = type(whole.__name__, (whole,), unchecked)
    return for_images.from_pretrained(**source, video_processor=SimpleNamespace(num_frames=None, fps=None))


def _commit(repo: str, revision: str | None) -> str:
    """The cache is tried first, so that a resumed run uses the model that began it."""
    if revision is None:
        say_cached_model(repo)
    with explained(f"find the model {repo}", _OTHERWISE):
        cached = try_to_load_from_cache(repo, _CONFIG, revision=revision)
        path = cached if isinstance(cached, str) else hf_hub_download(repo, _CONFIG, revision=revision)
    return Path(path).parent.name
